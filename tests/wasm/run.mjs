// Runs the tests of lib.rs, and reads an export as C would on wasm32: node run.mjs MODULE.wasm
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";

const report = (text, length) => console.error(Buffer.from(wasm.memory.buffer, text, length).toString());
const wasm = (await WebAssembly.instantiate(readFileSync(process.argv[2]), { host: { report } })).instance.exports;
wasm.set_up();

const tests = Object.keys(wasm).filter((name) => name.startsWith("test_"));
assert.equal(tests.length, 5);
for (const name of tests) {
  wasm[name]();
  console.log(`${name} ... ok`);
}

// The offsets in DLManagedTensorVersioned, with 4-byte pointers and 8-byte alignment for 64-bit fields.
const at = { major: 0, flags: 16, data: 24, device: 28, ndim: 36, dtype: 40, shape: 44, strides: 48, byteOffset: 56 };
const memory = () => new DataView(wasm.memory.buffer);
const word = (address) => memory().getUint32(address, true);
const wide = (address) => memory().getBigInt64(address, true);

const raw = wasm.export_reversed();
const pair = (field) => [0, 8].map((offset) => wide(word(raw + field) + offset));
assert.deepEqual([at.major, at.device, at.ndim, at.dtype].map((field) => word(raw + field)), [1, 1, 2, 0x00012002]);
assert.deepEqual([wide(raw + at.flags), wide(raw + at.byteOffset)], [1n, 0n]);
assert.deepEqual([pair(at.shape), pair(at.strides)], [[2n, 3n], [3n, -1n]]);
assert.equal(memory().getFloat32(word(raw + at.data), true), 3);
assert.equal(wasm.import_and_sum(raw), 21);

// Cut to 32 bits, each of these would look like the value that it replaces.
for (const place of [(raw) => word(raw + at.shape), (raw) => word(raw + at.strides), (raw) => raw + at.byteOffset]) {
  const raw = wasm.export_reversed();
  memory().setBigInt64(place(raw), wide(place(raw)) + (1n << 32n), true);
  assert.equal(wasm.import_and_sum(raw), -1);
}
console.log("the header's layout ... ok");
