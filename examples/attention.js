// Equation 1 in JavaScript, run on the exported vectors:
//
//   attnspec vectors export vectors
//   node examples/attention.js vectors > results.json
//   attnspec vectors verify vectors results.json --only attention

const fs = require("node:fs");
const path = require("node:path");

// Arrays are flat and row-major. q is (B, h, Lq, dk), k is (B, h, Lk, dk), v is (B, h, Lk, dv), mask is (B, 1, Lq, Lk).
function attention({ q, k, v, mask }) {
  const [B, h, Lq, dk] = q.shape;
  const [, , Lk, dv] = v.shape;
  const out = [];
  for (let head = 0; head < B * h; head++) {
    const sample = Math.floor(head / h);
    for (let i = 0; i < Lq; i++) {
      const scores = [];
      for (let j = 0; j < Lk; j++) {
        let dot = 0;
        for (let c = 0; c < dk; c++) dot += q.data[(head * Lq + i) * dk + c] * k.data[(head * Lk + j) * dk + c];
        scores.push(mask.data[(sample * Lq + i) * Lk + j] ? dot / Math.sqrt(dk) : -Infinity);
      }
      const top = Math.max(...scores);
      const powers = scores.map((score) => Math.exp(score - top));
      const total = powers.reduce((a, b) => a + b);
      for (let c = 0; c < dv; c++) {
        out.push(powers.reduce((sum, power, j) => sum + power * v.data[(head * Lk + j) * dv + c], 0) / total);
      }
    }
  }
  return out;
}

const { vectors } = JSON.parse(fs.readFileSync(path.join(process.argv[2], "vectors.json"), "utf8"));
const results = {};
for (const vector of vectors) {
  if (vector.function === "attention") results[vector.id] = attention(vector.inputs);
}
console.log(JSON.stringify({ version: 1, results }));
