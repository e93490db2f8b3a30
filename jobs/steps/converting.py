"""The convert step: a pool of actors works through the schedule's units."""

from shardwright.actors.converter import ConverterActor
from shardwright.artifact import Checkpoint
from shardwright.errors import JobError
from shardwright.jobs.progress import log, step
from shardwright.jobs.workers import cluster, metrics
from shardwright.jobs.workers.actor_count import default_actors
from shardwright.jobs.workers.demand import Demand
from shardwright.jobs.workers.pool import Pool
from shardwright.options import Options
from shardwright.planning import CheckpointPlan
from shardwright.storage import Store, UploadGoneError
from shardwright.transfer import Conversion, stored_checkpoint
from shardwright.transfer.schedule import Schedule, schedule

MOST_ATTEMPTS = 3


def convert(store: Store, checkpoint_plan: CheckpointPlan, options: Options) -> Checkpoint:
    work = schedule(checkpoint_plan.output.tensor_files, store.min_part_bytes)
    attempts = 0
    while True:
        try:
            return _attempt(store, checkpoint_plan, work, options)
        except JobError as error:
            # Jobs that make the same checkpoint share its uploads, and the first to finish
            # pulls them from under the others. The next attempt then only tidies up.
            if stored_checkpoint(store, checkpoint_plan):
                return _attempt(store, checkpoint_plan, work, options)
            attempts += 1
            if not isinstance(error, UploadGoneError) or attempts == MOST_ATTEMPTS:
                raise
            log.warning(f"{error}; going on from what is stored")


def _attempt(
    store: Store, checkpoint_plan: CheckpointPlan, work: Schedule, options: Options
) -> Checkpoint:
    on_gpu = options.device == "cuda"
    demand = Demand("convert", work.memory_bytes_on(options.device), gpus=int(on_gpu))
    demand.check_possible()
    conversion = Conversion(store, checkpoint_plan, work)
    # A job clears its workspace after it records the checkpoint, so this look cannot miss it.
    if checkpoint := stored_checkpoint(store, checkpoint_plan):
        log.info("another job has finished the same checkpoint; going on with that")
        conversion.workspace.abort_uploads()
        conversion.workspace.clear()
        return checkpoint
    units = conversion.units_left()
    if done := len(work.units) - len(units):
        log.info(f"resuming: {done} of {len(work.units)} units are done")
    total, left = (sum(unit.read_bytes for unit in some) for some in (work.units, units))
    sources = {read.location for unit in work.units for read in unit.reads}
    places = cluster.gpus() if on_gpu else cluster.cpus()
    pool = Pool(
        ConverterActor,
        (conversion.workspace, "cuda" if on_gpu else "cpu"),
        demand,
        timeout=options.timeout,
        size=options.workers or default_actors(left, places, can_grow=cluster.can_grow()),
        calls_in_flight=work.units_in_flight,
        locations=(store.location, *sources),
    )
    with step("convert", total, total - left) as advance:
        with pool:
            for unit, receipt in pool.map("convert", units):
                conversion.unit_done(receipt)
                advance(unit.read_bytes)
                metrics.count("units", 1)
                metrics.count("bytes_read", unit.read_bytes)
                metrics.count("bytes_written", unit.write_bytes)
            for join, part in pool.map("join", conversion.joins_left()):
                conversion.join_done(join, part)
        return conversion.finish()
