"""Methods, which choose codes and scales, and the scheme that names one with a number format."""

from shardwright.quantization.encoding import Cast, Copied, Encoding, Product, TensorSpec, plain
from shardwright.quantization.loaded import LoadedWeight
from shardwright.quantization.method import Fitted, Method, projections
from shardwright.quantization.scheme import Scheme

__all__ = [
    "Cast",
    "Copied",
    "Encoding",
    "Fitted",
    "LoadedWeight",
    "Method",
    "Product",
    "Scheme",
    "TensorSpec",
    "plain",
    "projections",
]
