"""The typed parts that a model is described with. Each knows how to shard itself."""

from shardwright.blocks.attention import Attention, BlockSparsity, ungrouped
from shardwright.blocks.embedding import Embedding, Head
from shardwright.blocks.feed_forward import MLP, Activation, Experts, FeedForward
from shardwright.blocks.model import Layer, Model, Outline, SpecialTokens, Stack
from shardwright.blocks.parameters import Linear, Norm, Parameter, Table, fuse
from shardwright.blocks.rotary import LinearScaling, Llama3Scaling, LongRope, Rotary, YarnScaling
from shardwright.blocks.split import Rank, Split
from shardwright.blocks.walk import map_parameters, parameters

__all__ = [
    "MLP",
    "Activation",
    "Attention",
    "BlockSparsity",
    "Embedding",
    "Experts",
    "FeedForward",
    "Head",
    "Layer",
    "Linear",
    "LinearScaling",
    "Llama3Scaling",
    "LongRope",
    "Model",
    "Norm",
    "Outline",
    "Parameter",
    "Rank",
    "Rotary",
    "SpecialTokens",
    "Split",
    "Stack",
    "Table",
    "YarnScaling",
    "fuse",
    "map_parameters",
    "parameters",
    "ungrouped",
]
