"""The verify step: an actor holds an artifact against its source, and the result in words."""

from functools import partial

from shardwright.artifact import Artifact, Manifest, Verification
from shardwright.errors import InputError
from shardwright.jobs.summaries import agreement_text
from shardwright.options import Options
from shardwright.planning import SourceModel
from shardwright.sources import Source
from shardwright.verification.gate import PROMPT_TOKENS, Gate, prompt_samples
from shardwright.verification.origin import FolderLocation, open_original
from shardwright.verification.tolerances import first_fault

MOST_CPUS = 16


def source_to_verify(job_input: SourceModel | Artifact, options: Options) -> Source:
    """Refuses a format that cannot be verified. An artifact is held against its own source."""
    check_format(options.format)
    if isinstance(job_input, SourceModel):
        return job_input.source
    manifest = job_input.manifest
    check_format(manifest.checkpoint.recipe.format)
    return open_original(manifest, *recorded_inputs(manifest, options)).source


def open_gate(job_input: SourceModel | Artifact, options: Options) -> Gate:
    """Tokenises `--prompts`, so that a bad file is refused before any work."""
    samples = prompt_samples(options)
    if not samples:
        return Gate(options.max_kl)
    from shardwright.runtime import Tokenizer
    from shardwright.runtime.sample_ids import sample_ids

    if isinstance(job_input, SourceModel):
        model, copies = job_input.outline, job_input.tokenizer
        tokenizer = partial(Tokenizer.of_files, *copies)
    else:
        model, tokenizer = job_input.manifest.model, partial(Tokenizer.of, job_input)
    sequences = sample_ids(samples, tokenizer, PROMPT_TOKENS, model.vocab_size, "--prompts")
    return Gate(options.max_kl, tuple(tuple(ids.tolist()) for ids in sequences))


def check_format(name: str) -> None:
    if name == "fastertransformer":
        raise InputError(
            f"a checkpoint in the {name} format has no graphs to verify; verify a build of the "
            "same source with --format trtllm"
        )


def recorded_inputs(
    manifest: Manifest, options: Options
) -> tuple[FolderLocation, FolderLocation | None]:
    """The source and any adapter, reached as the job reaches whatever it reads."""
    source, adapter = FolderLocation(options.locate_input(manifest.source.url)), manifest.adapter
    return source, FolderLocation(options.locate_input(adapter.url)) if adapter else None


def verify_on_cluster(
    artifact: Artifact,
    source: FolderLocation,
    adapter: FolderLocation | None,
    gate: Gate,
    timeout: float,
) -> Verification:
    """Ray must be connected. The manifest need not be published."""
    import ray

    from shardwright.actors.verifier import VerifierActor
    from shardwright.jobs.workers.demand import Demand
    from shardwright.jobs.workers.pool import Pool
    from shardwright.verification.memory import verification_bytes

    demand = Demand("verify", verification_bytes(artifact.manifest, gate))
    free = int(ray.available_resources().get("CPU", 0)) if demand.fits_a_node() else MOST_CPUS
    demand = demand.with_threads(min(max(free, 1), MOST_CPUS), timeout)
    locations = (artifact.location, *(at.location for at in (source, adapter) if at))
    with Pool(VerifierActor, (), demand, timeout=timeout, locations=locations) as pool:
        return pool.call("verify", (artifact, source, adapter, gate))


def describe_failure(verification: Verification) -> str:
    fault = first_fault(verification.pieces, verification.kl_divergence, verification.tolerances)
    return f"{fault} ({agreement_text(verification)})"


def describe_success(verification: Verification) -> str:
    lengths = verification.prompt_lengths
    lines = [
        f"verified against {verification.reference}: {agreement_text(verification)}",
        f"prompts: {verification.prompts}, {len(lengths)} with {sum(lengths):,} tokens in all",
        *(f"crossed: the {threshold}" for threshold in verification.crossed),
        *(f"not crossed: the {threshold}" for threshold in verification.not_crossed),
        "the checkpoint was run on the CPU; no engine was run",
    ]
    return "\n".join(lines)
