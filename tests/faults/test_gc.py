"""What gc removes, and what it must leave."""

import itertools
import json
import time

import pytest

from shardwright.artifact.leases import Lease
from shardwright.errors import InputError, JobError
from shardwright.jobs.commands.gc import gc
from shardwright.storage import StoreFullError, locate, open_destination
from shardwright.transfer import Conversion, Converter
from shardwright.transfer.schedule import schedule
from tests.faults.destinations import Folder, Prefix, leftovers, manifest_of, published
from tests.faults.rig import CHECKPOINT, ENGINES
from tests.support.local import convert_locally, plan_of_checkpoint


def abandon_a_conversion(source, url, **options):
    store, checkpoint_plan = open_destination(locate(url)), plan_of_checkpoint(source, **options)
    work = schedule(checkpoint_plan.output.tensor_files, store.min_part_bytes, 64 << 10)
    conversion = Conversion(store, checkpoint_plan, work)
    Converter(conversion.workspace).convert(work.units[0])


def checkpoints_in(dest):
    return {name.rpartition("/")[0] for name in dest.names() if name.startswith("checkpoints/")}


def history_of(dest):
    return sorted(name for name in dest.names() if name.startswith("manifests/"))


def test_keeps_the_latest_and_a_dry_run_only_tells(small, dest, capsys):
    folders = [
        convert_locally(small, dest.url, tp=tp).manifest.checkpoint.folder for tp in (1, 2, 4)
    ]
    abandon_a_conversion(small, dest.url, pp=2)
    before = dest.names(), dest.uploads()
    assert before[1]
    gc(dest.url, keep=2, dry_run=True)
    foretold = capsys.readouterr().out
    assert (dest.names(), dest.uploads()) == before

    gc(dest.url, keep=2)
    told = capsys.readouterr().out
    assert told == foretold.replace("would remove", "removed").replace("would abort", "aborted")
    for name in before[0] - before[1] - dest.names():
        assert f"removed {dest.url}/{name}\n" in told
    assert checkpoints_in(dest) == set(folders[1:])
    assert [len(published(dest, manifest=name)) for name in history_of(dest)] == [3, 5]
    assert not leftovers(dest)


def test_the_current_artifact_stays_however_old(small, dest, undisturbed):
    convert_locally(small, dest.url, tp=2)
    convert_locally(small, dest.url, tp=4)
    dest.put("manifest.json", dest.get(history_of(dest)[0]))
    gc(dest.url, keep=1)
    assert published(dest) == undisturbed(small)
    assert len(checkpoints_in(dest)) == len(history_of(dest)) == 1


def test_what_is_not_ours_stays(small, dest):
    old = convert_locally(small, dest.url).manifest.checkpoint.folder
    convert_locally(small, dest.url, tp=2)
    ours = dest.names()
    for name in (
        "README.md",
        f"{old}/notes.txt",
        "checkpoints/0123456789abcdef/rank0.safetensors",
        "checkpoints/epoch-3/model.bin",
        "manifests/mine.json",
        "records/checkpoints/0123456789abcdef.json",
        "leases/0123456789abcdef.json",
        "leases/office.pdf",
        "work/plan.txt",
    ):
        dest.put(name, b'{"mine": true}')
    for nested in ("nested", "records", "work", "checkpoints/more"):
        convert_locally(small, f"{dest.url}/{nested}")
        abandon_a_conversion(small, f"{dest.url}/{nested}", tp=2)
    store = open_destination(locate(dest.url))
    store.begin_upload("backup.tar")
    store.begin_upload(f"{old}/video.mp4")
    foreign, uploads = dest.names() - ours, dest.uploads()
    gc(dest.url, keep=1, grace=0)
    assert foreign <= dest.names()
    assert dest.uploads() == uploads
    assert f"{old}/rank0.safetensors" not in dest.names()


def test_calibration_stays_while_an_artifact_or_a_job_has_it(small, disk):
    convert_locally(small, disk.url)
    manifest = manifest_of(disk)
    manifest["checkpoint"]["recipe"]["calibration"] = "a" * 16
    disk.put("manifest.json", json.dumps(manifest).encode())
    for letter in "abc":
        disk.put(f"calibration/{letter * 16}/statistics/layer0.safetensors", b"figures")
        disk.put(f"calibration/{letter * 16}/scales/{'0' * 16}/layer0.safetensors", b"figures")
    disk.put("calibration/samples.txt", b"the user's own")
    before = disk.names()
    with Lease(open_destination(locate(disk.url)), "use") as lease:
        lease.hold(f"calibration/{'b' * 16}")
        gc(disk.url)
    assert disk.names() == {name for name in before if "c" * 16 not in name}


def test_a_neighbour_with_a_longer_name_is_left_alone(small, bucket, s3):
    neighbour = Prefix(bucket, "dest-2")
    abandon_a_conversion(small, neighbour.url)
    before = neighbour.names(), neighbour.uploads()
    abandon_a_conversion(small, s3.url)
    gc(s3.url, grace=0)
    assert (neighbour.names(), neighbour.uploads()) == before


def test_an_unreadable_manifest_stops_it(small, disk):
    convert_locally(small, disk.url)
    convert_locally(small, disk.url, tp=2)
    disk.put("manifest.json", b'{"format_version": 99}')
    before = disk.names()
    with pytest.raises(InputError, match="Upgrade"):
        gc(disk.url, keep=1)
    assert disk.names() == before


def test_a_mistyped_destination_is_not_created(tmp_path):
    with pytest.raises(InputError, match="no artifact"):
        gc(Folder(tmp_path / "typo").url)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("deletes_done", [1, 2])
def test_another_gc_finishes_one_that_was_cut_off(small, s3, proxy, deletes_done):
    convert_locally(small, s3.url)
    current = convert_locally(small, s3.url, tp=2).manifest.checkpoint
    proxy.inject("AccessDenied", "DeleteObjects", skip=deletes_done)
    with pytest.raises(JobError):
        gc(s3.url, keep=1)
    assert len(history_of(s3)) == 1
    gc(s3.url, keep=1)
    assert all(current.id in name for name in s3.names() - {"manifest.json"})


def test_a_running_job_loses_nothing_at_any_step(rig, small, s3, proxy, undisturbed):
    convert_locally(small, s3.url)
    removed = []

    def collect(_):
        before = s3.names(), s3.uploads()
        gc(s3.url, keep=1)
        removed.append((before[0] - s3.names()) | (before[1] - s3.uploads()))

    proxy.inject(collect, "CompleteMultipartUpload", "rank0.safetensors")
    proxy.inject(collect, "UploadPart", "rank1.engine")
    proxy.inject(collect, "PutObject", "/manifest.json")
    rig.build(small, s3.url, *ENGINES)
    assert removed == [set()] * 3
    assert published(s3) == undisturbed(small)
    assert published(s3, "engines", history_of(s3)[-1]) == published(s3, "engines")

    engines = manifest_of(s3)["engines"]
    convert_locally(small, s3.url, tp=2)
    gc(s3.url, keep=1)
    assert not any(engines["id"] in name for name in s3.names())
    assert published(s3) == undisturbed(small)


def test_a_killed_jobs_files_go_once_its_lease_has_expired(rig, small, s3, hold):
    gate = hold("PutObject", "records/checkpoints")
    job = rig.start(small, s3.url, *CHECKPOINT)
    gate.reached()
    job.kill()
    gate.open("reset")
    before = s3.names()
    gc(s3.url)
    assert s3.names() == before
    time.sleep(1)
    gc(s3.url, grace=1)
    assert not s3.names()


def test_a_job_takes_up_an_old_checkpoint_that_gc_has_chosen(rig, small, s3, proxy, undisturbed):
    convert_locally(small, s3.url, tp=2)
    convert_locally(small, s3.url)
    jobs = []
    proxy.inject(
        lambda _: jobs.append(rig.build(small, s3.url, *CHECKPOINT)), "PutObject", "leases"
    )
    gc(s3.url, keep=1)
    assert jobs[0].said("already stored")
    assert published(s3) == undisturbed(small)
    for name in history_of(s3):
        assert published(s3, manifest=name)


def test_a_job_waits_for_gc_to_remove_an_old_checkpoint(rig, small, s3, proxy, undisturbed):
    convert_locally(small, s3.url, tp=2)
    convert_locally(small, s3.url)
    jobs = []

    def start_the_job(_):
        jobs.append(rig.start(small, s3.url, *CHECKPOINT))
        jobs[0].wait_to_say("waiting for gc")

    proxy.inject(start_the_job, "DeleteObjects")
    gc(s3.url, keep=1)
    assert jobs[0].finish().steps() == ["convert"]
    assert published(s3) == undisturbed(small)


def test_a_mistyped_path_or_a_parent_is_refused(small, dest):
    for name in ("team/a", "b"):
        convert_locally(small, f"{dest.url}/{name}")
    before = dest.names()
    with pytest.raises(InputError, match=f"below it: {dest.url}/b, {dest.url}/team/a$"):
        gc(dest.url)
    for wrong in ("team/c", "b/checkpoints"):
        with pytest.raises(InputError, match="Check the path"):
            gc(f"{dest.url}/{wrong}", dry_run=True)
    assert dest.names() == before


def test_a_first_job_that_stopped_is_collected(small, dest):
    abandon_a_conversion(small, dest.url)
    gc(dest.url)
    assert not dest.names()
    assert not dest.uploads()


@pytest.mark.parametrize("refusals", [1, 4, 1000])
def test_a_store_with_no_room_for_the_lease(small, dest, monkeypatch, capsys, refusals):
    convert_locally(small, dest.url, tp=4)
    current = convert_locally(small, dest.url, tp=2).manifest.checkpoint.folder
    abandon_a_conversion(small, dest.url, pp=2)
    gc(dest.url, keep=1, dry_run=True)
    foretold = capsys.readouterr().out.replace("would remove", "removed")
    kind, tries = type(open_destination(locate(dest.url))), itertools.count()
    write = kind.write

    def write_if_there_is_room(*arguments):
        if next(tries) < refusals:
            raise StoreFullError("the disk is full")
        write(*arguments)

    monkeypatch.setattr(kind, "write", write_if_there_is_room)
    gc(dest.url, keep=1)
    told = capsys.readouterr().out.replace("aborted", "would abort")
    assert sorted(told.splitlines()) == sorted(foretold.splitlines())
    assert checkpoints_in(dest) == {current}
    assert published(dest)
    assert not leftovers(dest)
