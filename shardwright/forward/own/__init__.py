"""The families that transformers lacks. They share no code with the blocks or the graphs."""

from shardwright.forward.own.fastertransformer import FasterTransformerGpt
from shardwright.forward.own.grok1 import Grok1
from shardwright.forward.own.network import OwnNetwork
from shardwright.forward.own.phi3small import Phi3Small

OWN_NETWORKS: dict[str, type[OwnNetwork]] = {
    "fastertransformer_gpt": FasterTransformerGpt,
    "grok1": Grok1,
    "phi3small": Phi3Small,
}
