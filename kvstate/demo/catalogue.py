"""An invented shop: products that are known in advance, and searches that are not."""

from typing import NamedTuple

INSTRUCTION = (
    "You answer shoppers' searches for an outdoor shop. Use only the product description below. "
    "Answer in one short sentence, and say so if the description does not tell."
)

PRODUCTS = {
    "tent": """Larkfell 2 tent. A free-standing tent for two people and three seasons. It weighs
1.6 kg with poles, pegs and bag, and packs down to 42 by 14 cm. The floor measures 215 by 130 cm,
and the inner tent is 102 cm high at its centre. Each side has its own door and a porch that holds
a large rucksack and a pair of boots. The flysheet is ripstop nylon, coated with silicone on both
sides and waterproof to 3,000 mm. The groundsheet is waterproof to 6,000 mm, and all seams are
taped. Two aluminium poles cross at the top and clip to the inner tent, so one person can pitch it
in five minutes. In rain the flysheet can go up first. Two roof vents reduce condensation, and they
open from inside. There are four mesh pockets and a hook for a lamp. The tent comes with twelve
pegs, four reflective guy lines and a repair sleeve. A footprint is sold separately. It is not
made for heavy snow. Dry it fully before storing it, and never wash it in a machine. The colours
are moss green and slate blue. The price is 289 euros, and the warranty lasts five years.""",
    "stove": """Emberwick Solo stove. A gas stove with its own pot, for one or two people. It boils
half a litre of water in 140 seconds, and one 100 g canister boils about twelve litres. The stove
and pot together weigh 340 g without gas. The burner, a folding stand and a small canister all
pack inside the pot, which holds 0.9 litres and is made of hard anodised aluminium. A pressure
regulator keeps the flame steady down to minus six degrees, and the valve turns low enough to
simmer rice. A ring of fins under the pot shields the flame from wind. It lights with a push
button, so no matches are needed. The pot has an insulating sleeve, a folding handle and a lid with
a strainer, and its base cover doubles as a measuring cup. The stove takes screw-top canisters of
butane and propane, which are not included and cannot be sent by post. Never use it inside a tent
or any closed space. Wash the pot by hand. A coffee press and a frying pan are sold separately.
The colour is graphite. The price is 94 euros, and the warranty lasts two years.""",
    "lamp": """Noctua 600 head lamp. A rechargeable lamp for running, climbing and camp. Its
brightest setting gives 600 lumens and reaches 110 metres. The battery lasts three hours on that
setting, nine hours at 200 lumens and sixty hours at 15 lumens. It charges through a USB-C port in
two and a half hours, and four small lights show the charge that is left. Three AAA cells fit in
place of the battery. The lamp weighs 86 g with its strap. One button chooses between a wide beam,
a spot beam and a red light that preserves night vision, and a long press locks it for travel. The
head tilts through sixty degrees. The housing survives half an hour under one metre of water and a
fall from two metres. The reflective strap comes off for washing and fits over a climbing helmet.
In frost the battery lasts about a third less, so keep it in a warm pocket until it is needed. The
box holds the lamp, the battery, a cable and a pouch that turns it into a lantern, but no charger.
The colours are black and orange. The price is 59 euros, and the warranty lasts three years.""",
}


class Search(NamedTuple):
    product: str
    query: str


SEARCHES = (
    Search("tent", "How much does the tent weigh?"),
    Search("stove", "How fast does the stove boil water?"),
    Search("lamp", "What is the price of the lamp?"),
    Search("tent", "Which colours does the tent come in?"),
)


def briefing(product: str) -> str:
    """All that comes before a query."""
    return f"{INSTRUCTION}\n\n{' '.join(PRODUCTS[product].split())}"
