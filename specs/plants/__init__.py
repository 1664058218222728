"""Bugs planted in the real code, in memory only: `python -m specs.plants`."""

from specs.plants.catalogue import PLANTS
from specs.plants.planting import Plant, StalePlant, first_catch, planted

__all__ = ["PLANTS", "Plant", "StalePlant", "first_catch", "planted"]
