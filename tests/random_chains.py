"""Generates specs in which each fold takes the results of those before it."""

from random_specs import Generator


class ChainGenerator(Generator):
    def expression(self, indices, depth):
        text = super().expression(indices, depth)
        earlier = [
            reads[-1]
            for own, reads in self.reads.items()
            if set(own) <= set(indices) and reads != self.given[own] and depth
        ]
        return f"tanh({' + '.join([text, *earlier])})" if earlier else text

    def spec(self):
        for _ in range(2):
            self.fold()
        return super().spec()
