"""The command line, with units so small that a tiny model has many."""

from importlib import import_module

from shardwright.jobs.cli import main

if __name__ == "__main__":
    planner = import_module("shardwright.transfer.schedule")
    planner.UNIT_BYTES, planner.LEAST_RUN_BYTES, planner.PARTS_AIMED_AT = 64 << 10, 0, 1 << 40
    main()
