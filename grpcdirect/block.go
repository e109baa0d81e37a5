package grpcdirect

import (
	"math/bits"
	"sync"
)

// A block is a pooled buffer with one owner. Its capacity is a power of two,
// unless it is too large for the pools.
type block struct {
	data []byte
	next *block // in a stream's inbox
}

const (
	minBlockBits = 9
	maxBlockBits = 26
)

var blockPools [maxBlockBits + 1]sync.Pool

// newBlock returns an empty block with room for size bytes.
func newBlock(size int) *block {
	class := bits.Len(uint(max(size, 1<<minBlockBits) - 1))
	if class > maxBlockBits {
		return &block{data: make([]byte, 0, size)}
	}
	if b, ok := blockPools[class].Get().(*block); ok {
		return b
	}
	return &block{data: make([]byte, 0, 1<<class)}
}

// free gives the block back. A block that is never freed is simply collected.
func (b *block) free() {
	// An append may have changed the capacity, so round it down.
	if class := bits.Len(uint(cap(b.data))) - 1; class >= minBlockBits && class <= maxBlockBits {
		b.data, b.next = b.data[:0], nil
		blockPools[class].Put(b)
	}
}

// grown returns a block with b's bytes and room for size in all.
func (b *block) grown(size int) *block {
	if cap(b.data) >= size {
		return b
	}
	larger := newBlock(size)
	larger.data = append(larger.data, b.data...)
	b.free()
	return larger
}
