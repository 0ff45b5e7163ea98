"""A small model with every role. Each test gives its denoiser or its blocks a body of its own."""

import random

import torch
from torch import nn

from evoformer.compat.replay import loop, roles, sampler

WIDTH, STEPS, BLOCKS = 16, 12, 6


def usual_step(self, x, t, conditioning):
    constant = self.condition(conditioning["single"]).tanh()
    return x + self.update(x * constant).sin() * t.sqrt()


def usual_block(self, z, mask):
    return z + self.scale * self.update(z).relu() * mask


class Denoiser(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.condition, self.update = body, *(nn.Linear(WIDTH, WIDTH) for _ in "cu")

    def forward(self, x, t, conditioning):
        return self.body(self, x, t, conditioning)


class Block(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.scale, self.update = body, 0.5, nn.Linear(WIDTH, WIDTH)

    def forward(self, z, mask):
        return self.body(self, z, mask)


class Templates(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(WIDTH, WIDTH)

    def forward(self, templates):
        return sum(self.one(template).mul_(2) for template in templates.clone())

    def one(self, template):
        return self.embed(template.mul_(3))


class Model(nn.Module):
    def __init__(self, step=usual_step, block=usual_block):
        super().__init__()
        self.denoiser, self.templates = Denoiser(step), Templates()
        self.blocks = nn.ModuleList(Block(block) for _ in range(BLOCKS))

    def forward(self, templates, steps=STEPS, between=None):
        z, mask = self.templates(templates), (templates[0, ..., :1] > -1).float()
        for block in [*self.blocks] * 2:
            z = block(z, mask)
        return z, *self.sample({"single": z.mean(0)}, steps, between)

    def sample(self, conditioning, steps, between):
        single = conditioning["single"]
        x, path = torch.randn(3, *single.shape, device=single.device), []
        for step, level in enumerate(torch.linspace(2, 0.1, steps, device=x.device)):
            if between:
                between(step, self, conditioning)
            x = x + torch.randn_like(x) * (0.5 if level > 1 else level.item())
            x = x + torch.arange(WIDTH).to(x.device) / 100
            x = self.denoiser(x, t=level.expand(3, 1, 1), conditioning=conditioning)
            path.append(x)
        return path


class LoopingModel(Model):
    """Its sampler is a loop like ours, whose host draws some of each step's inputs."""

    def sample(self, conditioning, steps, between):
        def step(x, level, shift):
            noisy = x + torch.randn_like(x) * level + shift
            return self.denoiser(noisy, t=level.repeat(3, 1, 1), conditioning=conditioning), noisy

        single = conditioning["single"]
        x = torch.randn(3, *single.shape, device=single.device)
        levels = torch.linspace(2, 0.1, steps, device=x.device)
        inputs = ((level, torch.tensor(random.random()).to(x.device)) for level in levels)
        with sampler.suspended():
            return loop.Steps(self.denoiser, step).take(x, inputs)


for owner, role in (
    (LoopingModel, roles.Sampler(__name__, "LoopingModel", "sample", steps="steps")),
    (Model, roles.Model(__name__, "Model")),
    (Model, roles.Sampler(__name__, "Model", "sample", steps="steps")),
    (Block, roles.Block(__name__, "Block")),
    (Denoiser, roles.Denoiser(__name__, "Denoiser", changing=("x", "t"))),
    (Templates, roles.TemplateLoop(__name__, "Templates")),
    (Templates, roles.Template(__name__, "Templates", "one")),
):
    role.give_to(owner)
    roles.for_all.add(owner)
