"""`trtllm-build` for one rank. The arguments are the rank's number, and then that command's."""

import fcntl
import os
import select
import signal
import sys
from typing import Any


def die_with_parent() -> None:
    """Has the kernel kill this process when stdin closes, even in a call that holds the GIL."""
    fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(0, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([0], [], [], 0)[0]:
        sys.exit("the job has ended")


def main() -> None:
    die_with_parent()
    from tensorrt_llm.commands import build

    own_rank, build_and_save = int(sys.argv.pop(1)), build.build_and_save

    # The command has no option for one rank, and the other ranks' files are on other nodes.
    def build_own_rank(rank: int, *arguments: Any, **options: Any) -> Any:
        return rank != own_rank or build_and_save(rank, *arguments, **options)

    build.build_and_save = build_own_rank
    build.main()


if __name__ == "__main__":
    main()
