"""Unusual names in an unusual order, a required device, and a float mask that is 1 on real keys."""

import torch
from torch import nn


class Aufmerksamkeit(nn.Module):
    def __init__(self, device, koepfe, rate, breite, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.koepfe = koepfe
        self.fc1, self.fc2, self.fc3, self.fc4 = (nn.Linear(breite, breite) for _ in range(4))
        self.do = nn.Dropout(rate)
        self.wurzel = torch.sqrt(torch.FloatTensor([breite // koepfe])).to(device)

    def teile(self, t):
        return t.view(*t.shape[:2], self.koepfe, -1).permute(0, 2, 1, 3)

    def forward(self, a, b, c, m=None):
        e = self.teile(self.fc3(a)) @ self.teile(self.fc1(b)).permute(0, 1, 3, 2) / self.wurzel
        if m is not None:
            e = e + (1.0 - m) * -10000.0
        y = self.do(torch.softmax(e, dim=-1)) @ self.teile(self.fc4(c))
        return self.fc2(y.permute(0, 2, 1, 3).flatten(2))
