"""The planted bugs in quotas and the waiting queue."""

from specs.plants.planting import edited

_PLANTS = (
    edited(
        "floor-overshot",
        "A tenant just above its floor loses a whole run",
        "policies.floors:Floors.victim",
        "portion if deadline <= now or portion < excess else excess",
        "portion",
    ),
    edited(
        "floor-lapses-early",
        "A block loses its protection as soon as it is idle",
        "policies.floors:Floors.victim",
        "run.idle_since + lapse_after",
        "run.idle_since",
    ),
    edited(
        "evictions-uncounted",
        "A tenant's evicted blocks still count towards its floor",
        "state.tenants:Tenants._count_loss",
        "run.tier is DEVICE",
        "False",
    ),
    edited(
        "growth-past-limit",
        "A limit is checked only at admission",
        "planning.growth:_plan_blocks",
        "state.tenants is not None",
        "False",
    ),
    edited(
        "shared-blocks-count-twice",
        "A limit counts a hit that the tenant holds already",
        "planning.admission:_check_limit",
        "own - num_shared",
        "own",
    ),
    edited(
        "wanted-run-not-seen",
        "A waiting prompt protects nothing below its first run",
        "planning.waiting:WaitingPrompts.along",
        "while branch is not None:",
        "while branch is not None and not run.start:",
    ),
    edited(
        "hint-outlives-admission",
        "A request that was admitted by its tokens goes on waiting",
        "manager.expecting:WaitingRoom.hint_of",
        "self.line.hint_for(prompt)",
        "None",
    ),
)
SHARING = tuple(plant._replace(sharing=True) for plant in _PLANTS)
