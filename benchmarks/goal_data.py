"""The data of goals.py: model-written film reviews, and crops of scikit-image's photographs."""

import random

import skimage
import torch

SUBJECTS = [
    "the film", "this sequel", "the script", "her performance", "the ending", "the soundtrack",
    "the first hour", "the camera work", "his latest comedy", "the dialogue", "the whole cast",
    "this small documentary", "the story", "the final act", "the animation", "the remake",
]  # fmt: skip
PRAISE = [
    "is a quiet delight", "stays with you for days", "made me laugh out loud", "is a real joy",
    "earns every one of its tears", "moves with real confidence", "is sharp, warm and honest",
    "never wastes a minute", "is worth the price of a ticket", "surprised me in the best way",
    "looks wonderful on a big screen", "is good enough", "has a rough charm", "mostly works",
]  # fmt: skip
BLAME = [
    "is a tedious mess", "goes nowhere", "put me to sleep", "feels cheap and hurried",
    "has nothing new to say", "falls apart halfway through", "is hard to sit through",
    "wastes a fine idea", "tries too hard", "is not as clever as it thinks", "drags a little",
    "left me cold", "could have been shorter", "is forgotten by the time you reach the car",
]  # fmt: skip
ASIDES = [
    "I saw it on a wet Tuesday with my sister.", "The cinema was half empty.",
    "It is based on a novel that I have not read.", "Most of it takes place on a night train.",
    "The director began in television.", "It was shot over one winter in a fishing village.",
    "My neighbour has seen it twice.", "It runs for a little over two hours.",
]  # fmt: skip
JOINTS = [", and ", ", but ", ", although ", "; ", ", even if "]
PHOTOS = ["astronaut", "chelsea", "coffee", "rocket", "immunohistochemistry", "hubble_deep_field"]


def reviews(count, most_sentences=7):
    """Distinct reviews, most of them short. Many mix praise and blame, and so are close calls."""
    draw, found = random.Random(0), {}

    def sentence():
        clauses = [
            f"{draw.choice(SUBJECTS)} {draw.choice(PRAISE + BLAME)}"
            for _ in range(draw.choice([1, 1, 2]))
        ]
        return draw.choice(JOINTS).join(clauses).capitalize() + "."

    while len(found) < count:
        more = draw.choice([0, 0, 0, 1, 1, 2, most_sentences - 1])
        rest = [draw.choice([sentence(), draw.choice(ASIDES)]) for _ in range(more)]
        found[" ".join([sentence(), *rest])] = None
    return list(found)


def crops(count):
    """Distinct crops and mirror images of the photographs, normalized as for ImageNet."""
    draw, found = random.Random(0), []
    photos = [getattr(skimage.data, name)() for name in PHOTOS]
    photos.append(skimage.data.stereo_motorcycle()[0])
    mean, spread = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
    for number in range(count):
        photo = photos[number % len(photos)]
        height, width = photo.shape[:2]
        side = int(min(height, width) * draw.uniform(0.6, 1))
        top, left = draw.randint(0, height - side), draw.randint(0, width - side)
        pixels = torch.tensor(photo[top : top + side, left : left + side]) / 255
        image = ((pixels - mean) / spread).permute(2, 0, 1)[None]
        image = torch.nn.functional.interpolate(image, 224, mode="bilinear", antialias=True)
        found.append((image.flip(3) if draw.random() < 0.5 else image).contiguous())
    return found
