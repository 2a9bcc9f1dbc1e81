"""Federated adversarial training (Zizzo et al., arXiv 2012.01791): each step learns from the worst nearby samples."""

from simulator import FedAvg


class Adversarial(FedAvg):
    def __init__(self, radius=0.1, attack_steps=3):
        self.radius, self.attack_steps = radius, attack_steps

    def update(self, pack, model):
        return pack.update(model, gradient=self.gradient)

    def gradient(self, step):  # step.x is [clients, batch, ...].
        clean = x = step.x
        for _ in range(self.attack_steps):
            x = x + 2 * self.radius / self.attack_steps * step.input_gradient(x=x).sign()
            x = x.clamp(clean - self.radius, clean + self.radius)
        return step.gradient(x=x)
