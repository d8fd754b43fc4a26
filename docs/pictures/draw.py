"""Draws the pictures of docs/method.md, which are sections of what `permlm explain` shows.

python docs/pictures/draw.py MODEL
"""

import sys
from pathlib import Path

from permlm.formats.loading import load_model
from permlm.studies.explain.inspection import Inspector
from permlm.studies.explain.order import read_orders
from permlm.studies.explain.page import page_of
from permlm.studies.explain.picture import draw_picture

folder, model = Path(__file__).parent, load_model(sys.argv[1], None)
_, masks, shuffled, _, objectives, orders = page_of(read_orders(list("北京欢迎你"), ["4,2,5,3,1"], cut=0, seed=0), [])
for name, sections in {
    "objectives": [objectives],
    "orders": [orders],
    "masks": [masks],
    "shuffled": [shuffled],
}.items():
    draw_picture(sections, folder / f"{name}.svg")

ids = model.tokenizer.encode("New York is a city")
[order] = read_orders([model.tokenizer.piece(token) for token in ids], ["3,5,4,1,2"], cut=2, seed=0)
inspection = Inspector.of(model, layer=None, head=None, top=None, second_segment=None)(ids, order)
draw_picture(page_of([order], [inspection])[4:6], folder / "terms.svg")
