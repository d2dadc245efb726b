"""Searches over Python lists, one hypothesis at a time. Finished hypotheses stay in the beam."""

import torch

import attnspec

BOS, EOS = 5, 0


def argmax_decode(model, src):
    ys = [BOS]
    for _ in range(src.size(1) + 50):
        ys.append(int(model(torch.tensor([ys]))[0].argmax()))
        if ys[-1] == EOS:
            break
    return ys


def rank(hypothesis):
    seq, total = hypothesis
    return total / ((5 + len(seq)) / 6) ** 0.6


def beam_decode(model, src, k=4):
    beams = [([BOS], 0.0)]
    for _ in range(50 + src.size(1)):
        grown = [beam for beam in beams if beam[0][-1] == EOS]
        for seq, total in beams:
            if seq[-1] != EOS:
                top = model(torch.tensor([seq]))[0].topk(k)
                grown += [([*seq, int(i)], total + float(p)) for p, i in zip(*top, strict=True)]
        beams = sorted(grown, key=lambda beam: -beam[1])[:k]
        if all(seq[-1] == EOS for seq, _ in beams):
            break
    return max(beams, key=rank)[0]


offer = attnspec.decoding(greedy=argmax_decode, beam=beam_decode, pad_id=1, start_id=BOS, end_id=EOS)
