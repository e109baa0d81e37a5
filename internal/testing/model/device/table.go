//go:build linux

package device

import "iter"

// A table numbers things as the kernel does: from 0, reusing the lowest free
// number at once, so that a stale handle soon names something else.
type table[T comparable] struct {
	slots []T
	free  int // no slot below this one is free
}

func (t *table[T]) add(v T) uint32 {
	var empty T
	for t.free < len(t.slots) && t.slots[t.free] != empty {
		t.free++
	}
	if t.free == len(t.slots) {
		t.slots = append(t.slots, empty)
	}
	t.slots[t.free] = v
	return uint32(t.free)
}

// get returns the zero T if n is not in use.
func (t *table[T]) get(n uint32) (v T) {
	if int(n) < len(t.slots) {
		v = t.slots[n]
	}
	return v
}

func (t *table[T]) remove(n uint32) {
	var empty T
	t.slots[n] = empty
	t.free = min(t.free, int(n))
}

// all yields the entries, which may be removed meanwhile.
func (t *table[T]) all() iter.Seq2[uint32, T] {
	return func(yield func(uint32, T) bool) {
		var empty T
		for n := range t.slots {
			if t.slots[n] != empty && !yield(uint32(n), t.slots[n]) {
				return
			}
		}
	}
}
