"""Profiles ResNet-18 in int8 and writes the report to the path given."""

import sys
from pathlib import Path

import timm
import torch
from skimage import data, transform

import etprof

PHOTOS = ("astronaut", "chelsea", "coffee", "rocket", "immunohistochemistry", "hubble_deep_field")
MEAN, DEVIATION = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


def photo(name: str) -> torch.Tensor:
    pixels = torch.tensor(transform.resize(getattr(data, name)(), (224, 224)), dtype=torch.float32)
    return ((pixels - MEAN) / DEVIATION).permute(2, 0, 1)[None].contiguous()


def resnet18() -> torch.nn.Module:
    try:
        return timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    except Exception as error:  # the hub's client has many ways to fail
        print(
            f"No weights could be downloaded ({type(error).__name__}), "
            "so this uses a built-in, untrained ResNet-18."
        )
        return timm.create_model("resnet18", zero_init_last=False).eval()


if __name__ == "__main__":
    report = Path(sys.argv[1] if len(sys.argv) > 1 else "demo.html")
    photos = [photo(name) for name in PHOTOS]
    profile = etprof.profile(resnet18(), photos[0], recipe="int8", calibration=photos)
    print(profile)
    print(f"Wrote {profile.to_html(report)}")
