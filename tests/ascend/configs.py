"""Run the attention layers of models' configurations on `ascend`, with fallbacks forbidden.

    python -m ascend.configs FOLDER...

Each folder holds config.json files under any names. Each distinct layer runs once at its true size,
against the float64 reference. The exit code is 1 if one is refused.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

import torch

import hal
from hal.conformance.cases.graphs import Replay
from hal.conformance.harness import Rig, Row
from hal.conformance.harness.layers import Latent, Paged
from hal.models.description import Description

from . import plugin


def attention_layers(folders):
    """The names of the configurations that have each spec."""
    found = defaultdict(list)
    for path in sorted(path for folder in folders for path in Path(folder).glob("*.json")):
        specs = Description.read(json.loads(path.read_text())).specs()
        for spec in dict.fromkeys(specs.values()):
            if isinstance(spec, hal.Attention | hal.LatentAttention):
                found[spec].append(path.stem)
    return found


def serve(driver, spec, past):
    """A fresh and a continued prefill, then decode and verify from a graph."""
    layer = Paged(spec) if isinstance(spec, hal.Attention) else Latent(spec)
    rig = Rig(
        driver,
        torch.bfloat16,
        {"layer": layer},
        limits=hal.Limits(rows=2, tokens=12, context=past + 12, drafts=2),
        num_pages=past // 128 + 3,
        fallbacks=False,
    )
    old, new = rig.imagine(past), rig.sequence()
    rig.run(Row(old, 7), Row(new, 5))
    Replay(rig, hal.Bucket(rows=2, tokens=4, max_new=3))(Row(old, 3, drafts=2), Row(new, 1))


def main(folders):
    layers = attention_layers(folders)
    if not layers:
        sys.exit(f"no configuration with attention in {folders}\n{__doc__}")
    driver, refused = hal.select("ascend", device=None if plugin.ON_A_CHIP else "cpu"), 0
    for spec, names in layers.items():
        try:
            serve(driver, spec, past=(spec.reach or 128) - 3)  # the prefill crosses it
            print(f"ok       {spec}: {', '.join(names)}", flush=True)
        except hal.HalError as error:
            refused += 1
            print(f"REFUSED  {', '.join(names)}: {error}", flush=True)
    models = {name for names in layers.values() for name in names}
    print(f"{driver}: {len(layers)} distinct layers of {len(models)} models, {refused} refused")
    return 1 if refused else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
