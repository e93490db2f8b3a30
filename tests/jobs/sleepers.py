"""Actors in a module of their own, which is quick to import."""

import os
import time

from shardwright.actors.worker import Worker


class Sleeper(Worker):
    def __init__(self, name):
        self._name = name

    def sleep(self, seconds):
        time.sleep(seconds)
        return self._name, os.getpid()


class Other(Sleeper):
    pass
