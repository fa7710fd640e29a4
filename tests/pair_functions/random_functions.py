"""Seeded functions of `(score, batch, head, q, kv)`, as source text, so that a failure shows its function."""

import jax
import jax.numpy as jnp
import numpy as np

NEAR_LIMITS = [2**31 - 1, 2**31 - 20, -(2**31), 15 - 2**31, 2**24 + 1, 2**30, 65_537]
FLOATS = ["0.04", "0.5", "-0.0", "0.0", "1.0", "-1.5", "3.0", "0.1", "1e7", "jnp.inf"]
TABLE = 512


def _tables():
    rng = np.random.default_rng(0)
    return {
        "ids": rng.integers(0, 4, TABLE, np.int32).cumsum(dtype=np.int32) // 9,
        "small": rng.integers(-3, 4, TABLE, np.int32),
        "huge": rng.choice([*NEAR_LIMITS, 0, 5, -3], TABLE).astype(np.int32),
        "stamps": 1_700_000_000_000 + rng.integers(0, 3, TABLE).cumsum() * 2**31,
        "normal": rng.standard_normal(TABLE, np.float32),
        "special": rng.choice([np.nan, np.inf, -np.inf, 0.0, -0.0, 1, 2.5, 7e4, 3e-6], TABLE).astype(
            np.float32
        ),
        "seconds": 1.7e9 + rng.integers(0, 3, TABLE).cumsum() / 4,
    }


def compiled(source):
    tables = _tables()
    return eval(
        f"lambda s, b, h, q, kv: {source}",
        {"jnp": jnp, "lax": jax.lax, "at": lambda name, index: jnp.asarray(tables[name])[index % TABLE]},
    )


class Writer:
    """Each method gives an expression of its kind, whose nesting is about `depth`."""

    def __init__(self, seed, x64, has_score):
        self._rng, self._wide, self._has_score = np.random.default_rng(seed), int(x64), has_score

    def pick(self, *choices):
        return choices[self._rng.integers(len(choices))]

    def fill(self, depth, *templates):
        """Picks one, and writes an integer for each I in it, a float for each F and a boolean for each B."""
        kinds = {"I": self.integer, "F": self.real, "B": self.boolean}
        return "".join(f"({kinds[x](depth - 1)})" if x in kinds else x for x in self.pick(*templates))

    def index(self):
        return self.pick("q", "kv", "q", "kv", "q - kv", "b", "h")

    def integer(self, depth):
        if depth <= 0:
            table = self.pick("ids", "small", "huge", *["stamps"] * 2 * self._wide)
            number = f"jnp.int32({self.pick(0, 1, -1, 3, 8, self.pick(*NEAR_LIMITS))})"
            return self.pick(self.index(), self.index(), number, f"at('{table}', {self.index()})")
        narrow = self.pick("int8", "uint8", "int16", "uint32", *["int64", "uint64"] * self._wide)
        return self.fill(
            depth,
            *(
                "I + I",
                "I - I",
                "I - I",
                "I * I",
                "-I",
                "abs(I)",
                "I // I",
                "I % I",
                "I // 8",
                "I ** 3",
                "I ^ I",
            ),
            *(f"q + {self.integer(0)} - kv", f"kv + {self.integer(0)}", f"q + {self.integer(0)}", "I >> 3"),
            *(
                "jnp.maximum(I, I)",
                "jnp.clip(I, -5, 9)",
                "jnp.where(B, I, I)",
                "jnp.sign(I)",
                "B.astype(int)",
            ),
            *("(-F).astype(int)", "jnp.round(F).astype('int32')", "I.astype('int32')", "at('small', I)"),
            f"(I.astype('{narrow}') {self.pick('+', '-', '*', '//')} I.astype('{narrow}')).astype(int)",
            f"lax.{self.pick('div', 'rem')}(I.astype('int32'), I.astype('int32'))",
            *[self.integer(0)] * 6,
        )

    def real(self, depth):
        if depth <= 0:
            table = self.pick("normal", "special", *["seconds"] * self._wide)
            scaled = f"{self.pick('q', 'kv')} * {self.pick(*FLOATS)}"
            leaves = f"at('{table}', {self.index()})", f"jnp.float32({self.pick(*FLOATS)})", scaled
            return self.pick(*leaves, *["s"] * 2 * self._has_score)
        dtype = self.pick("bfloat16", "float16", "float32", "float8_e4m3fn", *["float64"] * self._wide)
        half, factor = self.pick("bfloat16", "float16"), self.pick(*FLOATS)
        return self.fill(
            depth,
            *("F + F", "F - F", "F * F", "F / F", "-F", "abs(F)", "1 / F", "F ** 2", "F ** 6", "jnp.sqrt(F)"),
            *(
                "jnp.minimum(F, F)",
                "jnp.where(B, F, F)",
                "jnp.sign(F)",
                "jnp.floor(F)",
                "I.astype('float32')",
            ),
            *(f"jnp.{self.pick('exp', 'log', 'tanh')}(F)", f"q * {factor} - kv * {factor}", f"I * {factor}"),
            *(f"F.astype('{dtype}').astype('float32')", f"I.astype('{dtype}').astype('float32')"),
            f"(F.astype('{half}') {self.pick(*'+-*/')} F.astype('{half}')).astype('float32')",
            *[self.real(0)] * 4,
        )

    def boolean(self, depth):
        relation = self.pick("<", "<=", ">", ">=", "==", "!=")
        table = self.pick("ids", "huge", "special", *["stamps", "seconds"] * self._wide)
        unsigned = self.pick("uint8", "uint32", *["uint64"] * self._wide)
        comparisons = (
            *(f"I {relation} I", f"F {relation} F", f"kv + I {relation} q", f"abs(q + I - kv) {relation} I"),
            *(f"q - kv {relation} I", f"at('{table}', q + {self.pick(0, 100)}) {relation} at('{table}', kv)"),
            f"I.astype('{unsigned}') {relation} I.astype('{unsigned}')",
            f"at('small', (q + {self.pick(0, 4, -9)}) // 8 * 7 + (kv {self.pick('// 16', '>> 3')})) > 0",
        )
        return self.fill(depth, *comparisons, *["B & B", "B | B", "~B", "B ^ B"] * (depth > 0))
