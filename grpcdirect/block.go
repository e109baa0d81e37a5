package grpcdirect

import (
	"math/bits"
	"sync"
)

// A block is a pooled buffer with one owner.
type block struct {
	data []byte
	next *block // in a stream's inbox
	kept bool   // a decoded message refers to data, so it is never reused
}

const (
	minBlockBits = 9
	maxBlockBits = 26
)

// blockPools[n] holds blocks with room for more than 1<<(n-1) bytes, and up to 1<<n.
var blockPools [maxBlockBits + 1]sync.Pool

func blockClass(size int) int { return bits.Len(uint(max(size, 1<<minBlockBits) - 1)) }

// newBlock returns an empty block with room for size bytes.
func newBlock(size int) *block {
	class := blockClass(size)
	if class <= maxBlockBits {
		if b, ok := blockPools[class].Get().(*block); ok && cap(b.data) >= size {
			return b
		}
	}
	if size < minBulk { // a larger block may be kept by a message, so it gets no room to spare
		size = 1 << class
	}
	return &block{data: make([]byte, 0, size)}
}

// free gives the block back. A block that is never freed is simply collected.
func (b *block) free() {
	if class := blockClass(cap(b.data)); class <= maxBlockBits && !b.kept {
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
