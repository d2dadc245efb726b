"""Renaming classes, reordering sums and respelling operations never turn a pass into a fault."""

import ast
import tempfile
from dataclasses import replace
from random import Random

from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from planted import cases, check, reported

CORRECT = {str(case): case for case in cases() if not case.lines}
NAMES = ["Block", "Net", "GPT", "CausalLM", "Encoder", "Decoder", "Thing", "Bert", "Attention", "Norm", "Positions"]
# Each is used only where its first operand turns out to be a tensor, so it can stand for any use of its operator.
SPELLINGS = {
    ast.Add: ["{1} + {0}", "{0} - -{1}", "torch.add({0}, {1})"],
    ast.Mult: ["{1} * {0}", "torch.multiply({0}, {1})"],
    ast.Div: ["{0} * (1 / {1})", "torch.divide({0}, {1})"],
    ast.MatMult: ["torch.matmul({0}, {1})", "torch.linalg.matmul({0}, {1})", "({0} * 2) @ {1} / 2"],
}


class Rewriter(ast.NodeTransformer):
    def __init__(self, random, renames):
        self.random, self.renames, self.in_forward = random, renames, False

    def visit_ClassDef(self, node):
        node.name = self.renames[node.name]
        return self.generic_visit(node)

    def visit_Name(self, node):
        return ast.Name(self.renames.get(node.id, node.id), node.ctx)

    def visit_FunctionDef(self, node):
        outer, self.in_forward = self.in_forward, node.name == "forward"
        self.generic_visit(node)
        self.in_forward = outer
        return node

    def visit_BinOp(self, node):
        self.generic_visit(node)
        if not self.in_forward or type(node.op) not in SPELLINGS or self.random.random() < 0.5:
            return node
        spelling = self.random.choice(SPELLINGS[type(node.op)]).format("a", "b")
        usual = ast.unparse(ast.BinOp(ast.Name("a"), node.op, ast.Name("b")))
        function = f"lambda a, b: {spelling} if torch.is_tensor(a) and a.is_floating_point() else {usual}"
        return ast.Call(ast.parse(function, mode="eval").body, [node.left, node.right], [])


def rewritten(source, random):
    tree = ast.parse(f"import torch\n{source}")
    classes = [node.name for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    renames = {name: f"{random.choice(NAMES)}{number}" for number, name in enumerate(classes)}
    return ast.unparse(Rewriter(random, renames).visit(tree))


@settings(max_examples=25, phases=[Phase.explicit, Phase.generate], report_multiple_bugs=False)
@example("models/rotary_gated:correct", 155)
@given(st.sampled_from(sorted(CORRECT)), st.integers(0, 2**16))
def test_an_equal_program_has_no_fault(name, seed):
    case = replace(CORRECT[name], source=rewritten(CORRECT[name].source, Random(seed)))
    with tempfile.TemporaryDirectory() as folder:
        assert reported(check(case.write(folder)), "fault") == [], case.source
