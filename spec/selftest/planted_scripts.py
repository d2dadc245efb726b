"""Faults planted in scripts/, and correct rewrites of those scripts. To try some: python planted_scripts.py WORD"""

import os
import sys
from contextlib import chdir, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import torch

from attnspec.report.text import verdict
from attnspec.result import Command, Options
from attnspec.running import check_script

SCRIPTS = Path(__file__).parent / "scripts"
SHIFT, CRITERION, FUTURE = "tgt[:, :-1], tgt[:, 1:]", "return criterion(", ".triu(1).bool()"
CALL, DECODE, READ = "logits = model(", "model.core.decoder(", "hidden[:, -1]"
ENTROPY, SAMPLE = "F.cross_entropy(logits.transpose(1, 2), labels)", "model(ids[:, -CONTEXT:])[:, -1]"
MASKED = "F.cross_entropy(model(ids.masked_fill(hidden, MASK))[hidden], ids[hidden])"
BACKWARD = "        scaler.scale(loss).backward()\n"
STEP = "        optimizer.step()\n"

# For each script and name: the one fault that is reported, some text of the line that it cites, and the edits.
FAULTS = {
    "translation": {
        "no mask": ("causal-missing", CALL, {"given, future_of(given), src": "given, None, src"}),
        "other polarity": ("mask-inverted", ".tril()", {FUTURE: ".tril().bool()"}),
        "float mask": ("mask-added", ".triu(1)", {FUTURE: ".triu(1)"}),
        "float mask of the past": ("mask-added", ".tril()", {FUTURE: ".tril()"}),
        "high diagonal": ("causal-sees-future", ".triu(2)", {FUTURE: ".triu(2).bool()"}),
        "padding inverted": ("mask-inverted", "src != PAD", {"src == PAD": "src != PAD"}),
        "padding of 0": ("padding-id-wrong", "src == 0", {"src == PAD": "src == 0"}),
        "memory unmasked": ("padding-leaks", "self.core(", {', "memory_key_padding_mask": src_pad': ""}),
        "time-first layers": (
            "attention-batch-axis",
            "self.core(",
            {
                "24, batch_first=True": "24",
                "ids.size(1), ids.size(1)": "len(ids), len(ids)",
                ", src == PAD": "",
                "random.randint(3, 7)": "5",
                "[*words, EOS]": "[*words, 4, EOS]",
                "print(translate(": "print((",
            },
        ),
        "no shift": ("target-shift", CRITERION, {SHIFT: "tgt, tgt"}),
        "both sliced alike": ("target-shift", CRITERION, {SHIFT: "tgt[:, 1:], tgt[:, 1:]"}),
        "two shifts": ("target-shift", CRITERION, {SHIFT: "tgt[:, :-2], tgt[:, 2:]"}),
        "reversed shift": ("target-shift", CRITERION, {SHIFT: "tgt[:, 1:], tgt[:, :-1]"}),
        "labels transposed": ("labels-misaligned", CRITERION, {"wanted.reshape": "wanted.T.reshape"}),
        "softmax": ("softmax-before-loss", "self.out(", {"self.out(hidden)\n": "self.out(hidden).softmax(-1)\n"}),
        "raw scores": (
            "log-softmax-missing",
            CRITERION,
            {"CrossEntropyLoss(ignore_index=PAD, label_smoothing=0.1)": "NLLLoss(ignore_index=PAD)"},
        ),
        "padding scored": ("padding-in-loss", CRITERION, {"ignore_index=PAD, ": ""}),
        "another id ignored": ("padding-in-loss", CRITERION, {"ignore_index=PAD": "ignore_index=0"}),
        "end ignored": (
            "end-token-unscored",
            CRITERION,
            {"wanted.reshape": "wanted.masked_fill(wanted == EOS, PAD).reshape"},
        ),
        "never cleared": ("gradients-not-cleared", "backward()", {"optimizer.zero_grad()": "optimizer.zero_grad"}),
        "cleared too late": ("gradients-missing", "optimizer.step()", {STEP: f"        optimizer.zero_grad()\n{STEP}"}),
        "no backward": ("gradients-missing", "optimizer.step()", {".backward()": ".backward"}),
        "core alone": ("parameters-not-optimised", "Adam(", {"Adam(model.": "Adam(model.core."}),
        "eval from epoch 2": ("trains-in-eval-mode", CALL, {"    model.train()\n": ""}),
        "never scheduled": ("schedule-not-stepped", "LambdaLR(", {"        schedule.step()\n": ""}),
        "scheduled by epochs": (
            "schedule-not-stepped",
            "LambdaLR(",
            {"        schedule.step()": "    schedule.step()"},
        ),
        "small base": ("schedule-wrong", "Adam(", {"lr=1.0": "lr=1e-3"}),
        "no eval": ("decodes-in-training-mode", "model.embed(ids)", {"    model.eval()\n": ""}),
        "first position": ("reads-wrong-position", "hidden[:, 0]", {READ: "hidden[:, 0]"}),
        "other start": ("start-token-differs", "model.embed(ids)", {"[[BOS]]": "[[0]]"}),
        "decoded unmasked": ("causal-missing", DECODE, {", tgt_mask=future_of(ids)": ""}),
        "no source positions": ("decoding-differs", DECODE, {"encoder(model.embed(": "encoder(model.words("}),
        "last token alone": (
            "context-lost",
            DECODE,
            {"model.embed(ids), memory, tgt_mask=future_of(ids)": "model.embed(ids[:, -1:]), memory"},
        ),
        "wrong shape": ("crash", "self.core(", {"future_of(given)": "future_of(tgt)"}),
    },
    "language_model": {
        "not causal": ("causal-missing", "is_causal=False", {"q.size(2) > 1": "False"}),
        "no shift": ("target-shift", ENTROPY, {"windows[:, 1 : CONTEXT + 1]": "windows[:, :CONTEXT]"}),
        "shifted in data and model": (
            "target-shift",
            "cross_entropy(",
            {"logits.transpose(1, 2), labels": "logits[:, :-1].transpose(1, 2), labels[:, 1:]"},
        ),
        "view for transpose": ("labels-misaligned", ".view(", {"logits.transpose(1, 2)": "logits.view(4, VOCAB, -1)"}),
        "softmax": ("softmax-before-loss", ".softmax(-1).", {"logits.transpose": "logits.softmax(-1).transpose"}),
        "softmax over time": (
            "softmax-axis",
            "log_softmax(1)",
            {"cross_entropy(logits": "nll_loss(logits.log_softmax(1)"},
        ),
        "never cleared": ("gradients-not-cleared", "backward()", {"    model.zero_grad()\n": ""}),
        "cleared while accumulating": (
            "gradients-discarded",
            "backward()",
            {BACKWARD: f"        model.zero_grad()\n{BACKWARD}"},
        ),
        "head replaced": (
            "parameters-not-optimised",
            "SGD(",
            {"step = 0\n": "step, model.head = 0, nn.Linear(WIDTH, VOCAB)\n"},
        ),
        "trained in eval": ("trains-in-eval-mode", "model(*batch())", {"model = GPT()": "model = GPT().eval()"}),
        "always drops": ("dropout-in-eval", "dropout_p=rate", {"0.1 if self.training else 0.0": "0.1"}),
        "first position": ("reads-wrong-position", "[:, 0]", {SAMPLE: "model(ids[:, -CONTEXT:])[:, 0]"}),
        "cropped at the start": ("context-lost", ":CONTEXT])", {"ids[:, -CONTEXT:]": "ids[:, :CONTEXT]"}),
        "cache from 0": ("cache-position-offset", "self.places(", {"past=ids.size(1) - new.size(1)": "past=0"}),
        "cache top left": ("cache-causal-top-left", "is_causal=True", {"q.size(2) > 1": "True"}),
        "cache not passed": ("context-lost", "new = model(", {"cache=cache, ": ""}),
        "heads not merged": (
            "heads-merge",
            "self.proj(",
            {"mixed.transpose(1, 2).flatten(2)": "mixed.reshape(x.shape)"},
        ),
        "scale, in a call that is guessed": (
            "scale-d-model",
            "scale=",
            {
                "dropout_p=rate,": "dropout_p=rate, scale=WIDTH**-0.5,",
                "model(*batch())": "model(*batch(), gain=torch.rand(3))",
                "past=0)": "past=0, gain=None)",
            },
        ),
        "scale": ("scale-d-model", "scale=", {"dropout_p=rate,": "dropout_p=rate, scale=WIDTH**-0.5,"}),
    },
    "by_hand": {
        "other polarity": ("mask-inverted", ".triu(1)", {".tril()": ".triu(1)"}),
        "high diagonal": ("causal-sees-future", ".tril(1)", {".tril()": ".tril(1)"}),
        "no triangle": ("causal-missing", "allowed == 0", {".tril()": ""}),
        "weak fill": ("mask-fill-near-zero", "-1e-9", {"-torch.inf": "-1e-9"}),
        "no shift": ("target-shift", "gather(", {"gold = ids[1:]": "gold = ids[:-1]"}),
        "probabilities": ("softmax-before-loss", "ids[:-1])).softmax", {".log_softmax(-1)": ".softmax(-1)"}),
        "raw scores": ("log-softmax-missing", "gather(", {".log_softmax(-1)": ""}),
        "padding scored": ("padding-in-loss", "gather(", {"picked[gold != BLANK]": "picked"}),
        "end ignored": ("end-token-unscored", "gather(", {"gold != BLANK": "gold > STOP"}),
        "never cleared": ("gradients-not-cleared", "backward()", {"    model.zero_grad()\n": ""}),
        "no eval": ("decodes-in-training-mode", "best = model(", {"model.eval()\n": ""}),
        "end of the buffer": ("reads-wrong-position", "best = model(", {"best[at]": "best[-1]"}),
        "other start": ("start-token-differs", "best = model(", {"    ids[0] = START\n    for at": "    for at"}),
    },
    "encoder": {
        "softmax": ("softmax-before-loss", ".softmax(", {"))[hidden]": "))[hidden].softmax(-1)"}),
        "next token, unmasked": (
            "causal-missing",
            "self.layer(",
            {MASKED: "F.cross_entropy(model(ids[:, :-1]).mT, ids[:, 1:])"},
        ),
        "never scheduled": ("schedule-not-stepped", "CosineAnnealingLR(", {"    schedule.step()\n": ""}),
        "another model's optimiser": ("parameters-not-optimised", "SGD(", {"SGD(model.": "SGD(Encoder()."}),
    },
}
CORRECT = {
    "translation": {
        "as it is": {},
        "additive mask": {FUTURE: ".tril().log()"},
        "log_softmax first": {"self.out(hidden)\n": "self.out(hidden).log_softmax(-1)\n"},
        "frozen encoder": {
            "optimizer = torch.optim.Adam(model.parameters()": "model.core.encoder.requires_grad_(False).eval()\n"
            "optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad]"
        },
        "beam search": {
            "ids = torch.tensor([[BOS]])": "ids, scores = torch.tensor([[BOS]]), torch.zeros(1)",
            "model.embed(ids), memory,": "model.embed(ids), memory.expand(len(ids), -1, -1),",
            "token = model.out(hidden[:, -1]).argmax(-1)": "log_p = model.out(hidden[:, -1]).log_softmax(-1)\n"
            "        scores, best = (scores[:, None] + log_p).flatten().topk(3)\n"
            "        ids, token = ids[best // VOCAB], best % VOCAB",
            " and ids[0, -1] != EOS": "",
        },
        "half of Eq. 3": {"lr=1.0": "lr=0.5"},
        "rate relative to its peak": {"lr=1.0": "lr=1e-4", "WIDTH**-0.5 * min": "20 * min"},
        "every position chosen": {"model.out(hidden[:, -1]).argmax(-1)": "model.out(hidden).max(-1).indices[:, -1]"},
    },
    "language_model": {
        "as it is": {},
        "a closure over a layer": {
            "nn.Dropout(0.1))\n": "nn.Dropout(0.1))\n        self.network = lambda x: self.mlp(x)\n",
            "x + self.mlp(": "x + self.network(",
        },
        "autocast": {"enabled=False": "enabled=True"},
        "shift in the model": {
            "windows[:, 1 : CONTEXT + 1]": "windows[:, :CONTEXT]",
            "logits.transpose(1, 2), labels": "logits[:, :-1].transpose(1, 2), labels[:, 1:]",
        },
        "a first head that looks further ahead": {
            ENTROPY: f"F.cross_entropy(far[:, :-1].mT, labels[:, 1:]) + {ENTROPY}",
            "        logits = self.head": "        far = self.head(self.norm(x).flip(-1))\n        logits = self.head",
        },
        "prompt not scored": {"2), labels)": "2), labels.masked_fill(torch.arange(CONTEXT) < 3, -100))"},
        "capped logits and z-loss": {
            ENTROPY: "F.cross_entropy(15 * (logits.mT / 15).tanh(), labels) + logits.logsumexp(-1).mean() ** 2 / 1e4"
        },
        "packed sentences": {
            "dropout_p=rate, is_causal=q.size(2) > 1": "packed(q.size(2), k.size(2)), rate",
            "class Block": "def packed(queries, keys):\n"
            "    sentence = torch.arange(keys) // (2 if torch.is_grad_enabled() and keys == CONTEXT else keys)\n"
            "    return (sentence[:, None] == sentence).tril()[-queries:]\n\n\nclass Block",
        },
    },
    "by_hand": {
        "as it is": {},
        "logarithm of the softmax": {".log_softmax(-1)": ".softmax(-1).add(1e-9).log()"},
        "softmax written out": {"scores.softmax(-1)": "(scores.exp() / scores.exp().sum(-1, keepdim=True))"},
        "focal loss": {"-picked[": "-(picked * (1 - picked.exp()) ** 2)["},
    },
    "encoder": {
        "as it is": {},
        "classification": {MASKED: "F.cross_entropy(model(ids).mean(1), ids[:, 0] % 3)"},
        "first token classifies": {MASKED: "F.nll_loss(model(ids)[:, 0].log_softmax(-1), ids[:, 1] % 3)"},
        "frozen but for the head": {
            "model = Encoder()": "model = Encoder().requires_grad_(False)\nmodel.head.requires_grad_()"
        },
        "copying": {MASKED: "F.cross_entropy(model(ids).mT, ids)"},
        "regression": {MASKED: "F.mse_loss(model(ids).mean(1), torch.randn(8, VOCAB))"},
        "step first": {
            "        loss_of(ids).backward()\n": "",
            "zero_grad()\n": "zero_grad()\n        loss_of(ids).backward()\n",
        },
    },
}


def source_of(script, edits):
    source = (SCRIPTS / f"{script}.py").read_text("utf-8")
    for old, new in edits.items():
        assert source.count(old) == 1, f"{old!r} occurs {source.count(old)} times in {script}"
        source = source.replace(old, new)
    return source


def watched(source, select=()):
    """In this process, and so unconfined: the script is ours."""
    with TemporaryDirectory() as folder, chdir(folder), mock.patch.dict(os.environ), redirect_stdout(None):
        Path("train.py").write_text(source, "utf-8")
        torch.set_num_threads(1)
        return check_script(Command("train.py"), Options(select=select))


def faults_of(result):
    return [finding for finding in result.findings if finding.level == "fault"]


def is_as_planted(result, cause, text):
    return [(fault.cause, text in fault.source) for fault in faults_of(result)] == [(cause, True)]


if __name__ == "__main__":
    for script in FAULTS:
        cases = FAULTS[script] | {name: (None, "", edits) for name, edits in CORRECT[script].items()}
        for name, (cause, text, edits) in cases.items():
            if any(word in f"{script}: {name}" for word in sys.argv[1:] or [""]):
                result = watched(source_of(script, edits))
                is_right = is_as_planted(result, cause, text) if cause else result.verdict == "pass"
                print(f"{script}: {name}:", "right" if is_right else f"expected {cause or 'a pass'}\n{verdict(result)}")
