"""What goes into a checkpoint beside the weights, and from which folder."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from shardwright.errors import InputError
from shardwright.sources import limits
from shardwright.sources.documents import read_object
from shardwright.sources.folder import ADAPTER_FOLDER
from shardwright.sources.reading import (
    LFS_POINTER_BYTES,
    in_parallel,
    refuse_lfs_pointer,
    shown,
)
from shardwright.sources.source import Source
from shardwright.sources.tokenizer import (
    ADDED_TOKENS,
    GENERATION_CONFIG,
    PROCESSOR_TEMPLATE,
    SPECIAL_TOKENS,
    TEMPLATE,
    TOKENIZER_CONFIG,
    TOKENIZER_SETTINGS,
    VOCABULARY_PARTS,
    is_code,
    is_for_serving,
    is_template,
    is_vocabulary,
)
from shardwright.storage import File, Location, checked_name, open_store

LEGAL = re.compile(
    rf"({ADAPTER_FOLDER}/)?(licen[cs]es/[\w -]+|([\w -]*[_ -])?(licen[cs]es?|notices?|copying"
    r"|copyright|patents|authors|attributions?|citation|eula|terms|policy)([_ -][\w -]*)?)"
    r"(\.[0-9]+)*(\.(md|txt|rst|pdf|html|docx|rtf|cff|bib|apache2?|mit|bsd|model|code))?",
    re.IGNORECASE,
)
MODEL_CARD = re.compile(
    rf"({ADAPTER_FOLDER}/)?((readme|model[_ -]?card)[\w-]*(\.(txt|rst|pdf))?|[^./][^/]*\.md)",
    re.IGNORECASE,
)
REASONS = {
    r"(.*/)?\..*": "hidden",
    r"[^/]*/": "a subfolder",
    r"(optimizer|scheduler|scaler|rng_state|random_states|train(er|ing)_|\w+_results\.).*|latest": (
        "a trainer's state"
    ),
    r".*\.(log|out|err)|events\.out\..*": "a log",
    r".*\.(safetensors|bin|pth?|ckpt|distcp|gguf|h5|msgpack|onnx|pkl|pickle)(\.index\.json)?": (
        "other weights, or a pickle"
    ),
    r".*\.py": "code, which only --format hf carries, for a config with auto_map",
    r".*": "not a file that a server or a redistributor is known to need",
}


@dataclass(frozen=True)
class Copy:
    """A file that goes into the checkpoint unchanged, as `name`."""

    location: Location
    file: File
    name: str

    def read_object(self, limit_bytes: int = limits.CONFIG_BYTES) -> dict[str, Any]:
        return read_object(open_store(self.location), self.file, limit_bytes)


Copies = tuple[Copy, ...]
Files = dict[str, Copy]


def gather(
    source: Source, adapter: Source | None, tokenizer: tuple[Location, tuple[File, ...]] | None
) -> tuple[Copies, Copies, Copies]:
    """The files for serving; the licences and model cards; and the model's own code."""
    base = _files_of(source)
    tuned = _files_of(adapter) if adapter and adapter.location != source.location else {}
    given = _by_name(*tokenizer) if tokenizer else {}
    serving = _only(base, is_for_serving)
    if tuned:
        serving = _overlaid(serving, _only(tuned, is_for_serving))
    if given:
        # Generation belongs to the model, but nothing else of another tokenizer may stay.
        kept = _only(serving, lambda name: not _is_tokenizers(name))
        serving = _overlaid(kept, _only(given, lambda name: not is_code(name)))
        serving |= _only(kept, GENERATION_CONFIG.__eq__)
    documents = _only(base, _is_document)
    for name, copy in _only(tuned, _is_document).items():
        place = f"{ADAPTER_FOLDER}/{name}" if name in documents else name
        documents[place] = Copy(copy.location, copy.file, place)
    documents = {name: copy for name, copy in documents.items() if not _is_long_card(copy.file)}
    code = _only(base, is_code) if "auto_map" in source.config else {}
    for files in (base, tuned, given):
        settings, own = files.get(TOKENIZER_CONFIG), _only(files, is_code)
        if own and settings == serving.get(TOKENIZER_CONFIG) and "auto_map" in _settings(files):
            code |= own
    _check([*serving.values(), *documents.values(), *code.values()])
    return _in_order(serving), _in_order(documents), _in_order(code)


def left_out(source: Source, copies: Iterable[Copy]) -> dict[str, str]:
    """Why each file of a folder is neither read nor carried. A subfolder counts as one."""
    carried = {copy.file.name for copy in copies if copy.location == source.location}
    opened = {name.partition("/")[0] for name in (*carried, *(f.name for f in source.files))}
    reasons = dict.fromkeys(source.ignored_files, "--ignore")
    unopened = (f"{name}/" for name in source.subfolders if name not in opened)
    for path in (*(file.name for file in source.other_files), *unopened):
        top, slash, _ = path.partition("/")
        name = path if top in opened else top + slash
        if path in carried or name in reasons:
            continue
        if is_for_serving(name):
            reasons[name] = "another folder's tokenizer, template or settings take its place"
        elif _is_document(name):
            reasons[name] = f"past the limit of {limits.DOCUMENT_BYTES // limits.MIB} MiB"
        else:
            reasons[name] = next(v for k, v in REASONS.items() if re.fullmatch(k, name, re.DOTALL))
    return dict(sorted(reasons.items()))


def _overlaid(lower: Files, upper: Files) -> Files:
    """Drops whatever of `lower` transformers would read in preference to a file of `upper`."""
    if any(map(is_vocabulary, upper)):
        lower = _only(lower, lambda name: not is_vocabulary(name) and name not in VOCABULARY_PARTS)
    if TOKENIZER_CONFIG in upper:
        lower = _only(lower, lambda name: name not in TOKENIZER_SETTINGS)
    else:
        _refuse_outranked_tokens(_settings(lower), upper)
    # A template's own file outranks tokenizer_config.json, and a named one outranks the default.
    if TEMPLATE in upper or _settings(upper).get("chat_template"):
        lower = _only(lower, lambda name: not is_template(name))
    elif legacy := upper.get(PROCESSOR_TEMPLATE):
        stale = _settings(lower).get("chat_template")
        if stale and stale != legacy.read_object().get("chat_template"):
            raise _outranked(legacy, "chat template", f"Save it as {TEMPLATE}")
        lower = _only(lower, lambda name: not is_template(name))
    return lower | upper


def _refuse_outranked_tokens(settings: dict[str, Any], upper: Files) -> None:
    """transformers skips the older files of tokens if the settings list the added tokens."""

    def text(token: Any) -> Any:
        if isinstance(token, list):
            return list(map(text, token))
        return token.get("content") if isinstance(token, dict) else token

    if not isinstance(listed := settings.get("added_tokens_decoder"), dict):
        return
    if copy := upper.get(SPECIAL_TOKENS):
        tokens = copy.read_object(limits.TOKENIZER_FILE_BYTES).items()
        if any(text(token) != text(settings.get(key)) for key, token in tokens):
            raise _outranked(copy, "special tokens")
    if (copy := upper.get(ADDED_TOKENS)) and "tokenizer.json" not in upper:
        tokens = copy.read_object(limits.TOKENIZER_FILE_BYTES).items()
        if any(text(listed.get(str(number))) != token for token, number in tokens):
            raise _outranked(copy, "added tokens")


def _outranked(copy: Copy, what: str, cure: str = "Save the whole tokenizer there") -> InputError:
    return InputError(
        f"{copy.location.url} has its {what} in {copy.name}, which the base model's "
        f"{TOKENIZER_CONFIG} outranks. {cure}, or leave it out with --ignore {copy.name}"
    )


def _check(copies: list[Copy]) -> None:
    for copy in copies:
        checked_name(copy.name)
        is_small = _is_document(copy.name) or is_code(copy.name)
        limit = limits.DOCUMENT_BYTES if is_small else limits.TOKENIZER_FILE_BYTES
        if copy.file.size > limit:
            raise InputError(
                f"{shown(copy.file.name)} has {copy.file.size:,} bytes; the limit for such a file "
                f"is {limit:,}. --ignore leaves it out"
            )
    size = sum(copy.file.size for copy in copies)
    if len(copies) > limits.SIDE_FILES or size > limits.ALL_SIDE_FILES_BYTES:
        raise InputError(
            f"{len(copies):,} files of {size:,} bytes would be carried beside the weights; the "
            f"limits are {limits.SIDE_FILES:,} and {limits.ALL_SIDE_FILES_BYTES:,}. --ignore "
            "leaves some out"
        )
    in_parallel(_refuse_pointer, [copy for copy in copies if copy.file.size < LFS_POINTER_BYTES])


def _refuse_pointer(copy: Copy) -> None:
    content = open_store(copy.location).read(copy.file)
    # A notice may well start with the word that a pointer starts with.
    if b"\noid sha256:" in content:
        refuse_lfs_pointer(copy.file, content)


def _files_of(source: Source) -> Files:
    read = (file for file in source.files if file.name == GENERATION_CONFIG)
    return _by_name(source.location, (*read, *source.other_files))


def _by_name(location: Location, files: Iterable[File]) -> Files:
    return {file.name: Copy(location, file, file.name) for file in files}


def _only(files: Files, is_wanted: Callable[[str], object]) -> Files:
    return {name: copy for name, copy in files.items() if is_wanted(name)}


def _in_order(files: Files) -> Copies:
    return tuple(files[name] for name in sorted(files))


def _settings(files: Files) -> dict[str, Any]:
    copy = files.get(TOKENIZER_CONFIG)
    return copy.read_object(limits.TOKENIZER_FILE_BYTES) if copy else {}


def _is_tokenizers(name: str) -> bool:
    return is_vocabulary(name) or name in (*VOCABULARY_PARTS, *TOKENIZER_SETTINGS)


def _is_document(name: str) -> bool:
    return bool(LEGAL.fullmatch(name) or MODEL_CARD.fullmatch(name))


def _is_long_card(file: File) -> bool:
    """A licence past the limit is refused instead, since a redistributor must not lose it."""
    return file.size > limits.DOCUMENT_BYTES and not LEGAL.fullmatch(file.name)
