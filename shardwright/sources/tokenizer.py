"""The files that travel with an artifact so that it can turn text into tokens."""

import re

from shardwright.errors import InputError
from shardwright.sources.folder import TEMPLATES_FOLDER, open_folder
from shardwright.sources.reading import shown
from shardwright.storage.store import File, Location

VOCABULARIES = (
    "tokenizer.json",
    "tokenizer.model",
    "sentencepiece.bpe.model",
    "spiece.model",
    "tekken.json",
    "vocab.json",
    "vocab.txt",
)
RARER_VOCABULARY = re.compile(
    r"[^./][^/]*\.(tiktoken|spm)|tokenizer\.model\.v\w+|tokenizer(\.[0-9]+)+\.json"
    r"|(tiktoken|sentencepiece|spm|spm_char)\.model|prophetnet\.tokenizer"
)
ADDED_TOKENS, SPECIAL_TOKENS = "added_tokens.json", "special_tokens_map.json"
VOCABULARY_PARTS = (
    *(ADDED_TOKENS, "merges.txt", "bpe.codes", "vocab.bpe", "encoder.json", "dict.txt"),
    *("normalizer.json", "emoji.json", "byte_maps.json", "entity_vocab.json", "target_vocab.json"),
    *("vocab-src.json", "vocab-tgt.json", "word_shape.json", "word_pronunciation.json"),
)
TOKENIZER_CONFIG = "tokenizer_config.json"
TOKENIZER_SETTINGS = (TOKENIZER_CONFIG, SPECIAL_TOKENS)
TEMPLATE, PROCESSOR_TEMPLATE = "chat_template.jinja", "chat_template.json"
NAMED_TEMPLATE = re.compile(rf"{TEMPLATES_FOLDER}/[^./][^/]*\.jinja")
GENERATION_CONFIG = "generation_config.json"
PROCESSOR_SETTINGS = re.compile(r"(\w*processor|audio_tokenizer|feature_extractor)_config\.json")
SINGLE_FILE_SUFFIXES = (".json", ".model", ".tiktoken")
ABOUT_WEIGHTS = re.compile(r"(adapter_)?config\.json|.*\.index\.json")


def find_tokenizer(location: Location) -> tuple[Location, tuple[File, ...]]:
    """The folder and the files that `--tokenizer` means.

    A file with a usual name brings its companions; one with another name comes alone.
    """
    folder = open_folder(location)
    named = folder.named
    if named and not is_for_serving(named.name):
        if not named.name.endswith(SINGLE_FILE_SUFFIXES) or ABOUT_WEIGHTS.fullmatch(named.name):
            raise InputError(
                f"--tokenizer: {shown(named.name)} is not a tokenizer; name its folder, or a "
                f"vocabulary that ends in {', '.join(SINGLE_FILE_SUFFIXES)}"
            )
        return folder.store.location, (named,)
    if not any(map(is_vocabulary, folder.files)):
        raise InputError(
            f"--tokenizer: there is no tokenizer at {location.url}; "
            f"it needs one of {', '.join(VOCABULARIES)} or *.tiktoken"
        )
    found = folder.files | folder.store.list_files(TEMPLATES_FOLDER, recursive=False)
    files = [found[name] for name in sorted(found) if is_for_serving(name) or is_code(name)]
    if named and is_vocabulary(named.name):
        files = [file for file in files if file == named or not is_vocabulary(file.name)]
    return folder.store.location, tuple(files)


def is_vocabulary(name: str) -> bool:
    return name in VOCABULARIES or bool(RARER_VOCABULARY.fullmatch(name))


def is_template(name: str) -> bool:
    return name in (TEMPLATE, PROCESSOR_TEMPLATE) or bool(NAMED_TEMPLATE.fullmatch(name))


def is_for_serving(name: str) -> bool:
    """Whether a tokenizer, a processor or generation reads the file."""
    is_setting = name in (*VOCABULARY_PARTS, *TOKENIZER_SETTINGS, GENERATION_CONFIG)
    is_processors = bool(PROCESSOR_SETTINGS.fullmatch(name))
    return is_setting or is_processors or is_vocabulary(name) or is_template(name)


def is_code(name: str) -> bool:
    return name.endswith(".py") and "/" not in name and not name.startswith(".")
