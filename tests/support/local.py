"""The planner and the conversion in this process, for the many tests that need no cluster."""

from shardwright.artifact import open_artifact
from shardwright.artifact.publishing import Publication
from shardwright.conversion import Conversion, Converter
from shardwright.gpus import parse_gpu
from shardwright.jobs.drafting import draft_checkpoint, draft_job, open_subject
from shardwright.options import Options, checked
from shardwright.planning import schedule
from shardwright.storage import locate, open_destination


def blueprint_of(source, gpu="L40S", **options):
    """Without a `builder`, the blueprint is not held against any builder, nor TensorRT-LLM."""
    checked_options, target = checked(Options, options), parse_gpu(gpu)
    subject = open_subject(locate(str(source)), checked_options)
    if "builder" in options:
        return draft_job(subject, checked_options, target).blueprint
    return draft_checkpoint(subject, checked_options, target)


def calibrated_locally(store, blueprint):
    if blueprint.calibration is None:
        return blueprint
    from shardwright.calibration.batches import token_batches
    from shardwright.calibration.measuring import Measurer
    from shardwright.calibration.stored import Shelf

    shelf = Shelf(store.location, blueprint.calibration)
    measurer = Measurer(shelf.calibration, token_batches(shelf.calibration), "cpu")
    for index in shelf.unmeasured_layers():
        shelf.keep_statistics(index, measurer.measure(index))
    for index in shelf.unfitted_layers():
        shelf.fit(index)
    return blueprint.with_scales(shelf.scales())


def convert_locally(source, dest, unit_bytes=None, **options):
    """Publishes a checkpoint without engines, and returns the Artifact."""
    store = open_destination(locate(str(dest)))
    publication, blueprint = Publication(store), blueprint_of(source, **options)
    blueprint = calibrated_locally(store, blueprint)
    work = schedule(blueprint.output.tensor_files, store.min_part_bytes, unit_bytes)
    conversion = Conversion(store, blueprint, work)
    converter = Converter(conversion.workspace)
    for unit in conversion.units_left():
        conversion.unit_done(converter.convert(unit))
    for join in conversion.joins_left():
        conversion.join_done(join, converter.join(join))
    publication.publish(blueprint.manifest(conversion.finish(), checked(Options, options)))
    return open_artifact(store.location)
