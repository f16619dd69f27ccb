"""Run the command line as it is, then print the CPU seconds that the compact network took."""

import atexit
import time

from qpcells import cli

prepare, seconds = cli.prepare, []


def prepare_with_a_clock() -> None:
    from qpcells.models.compact.network import CompactNetwork  # after the command's own set-up

    on_tiles = CompactNetwork.on_tiles

    def clocked(*arguments: object) -> object:
        started = time.thread_time()
        output = on_tiles(*arguments)
        seconds.append(time.thread_time() - started)
        return output

    CompactNetwork.on_tiles = clocked
    prepare()


if __name__ == "__main__":
    cli.prepare = prepare_with_a_clock
    atexit.register(lambda: print(sum(seconds)))
    cli.main()
