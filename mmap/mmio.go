//go:build amd64 || arm64

package mmap

// This file orders memory accesses as a device sees them. Package sync/atomic
// is not enough for that: it orders accesses between processors, which on arm64
// is a narrower domain than the one a device is in, and it does not flush
// write-combining buffers.
//
//	purpose                      amd64    arm64
//	memory before a record       nothing  DMB OSHST (DMB OSH in Publish)
//	flag before what it guards   nothing  DMB OSHLD
//	around a register store      SFENCE   DSB ST
//
// amd64 keeps loads and stores of ordinary memory in order by itself, for
// devices too, so Linux's dma_wmb and dma_rmb emit no instruction there either.

// BurstSize is the size of a write-combining buffer, the unit that [RingBurst] copies.
const BurstSize = 64

// Ring stores value in record, a word of ordinary memory that the device reads,
// and then word in register, a device register, as a single 64-bit store. The
// device sees earlier stores before the record, and the record before the
// register. The store has left this processor when Ring returns.
//
// Both values are stored in host byte order. The sequence is one assembly
// function so that the scheduler cannot move the goroutine to another
// processor between a store and its barrier.
//
//go:noescape
func Ring(record *uint32, value uint32, register *uint64, word uint64)

// RingBurst is like [Ring], but copies head and then tail to a write-combining
// register, in ascending order. Two slices let a message wrap around the end of
// a queue. It panics unless both are multiples of [BurstSize] and fit in register.
func RingBurst(record *uint32, value uint32, register, head, tail []byte) {
	if (len(head)|len(tail))%BurstSize != 0 || len(head)+len(tail) > len(register) {
		panic("mmap: RingBurst needs whole 64-byte blocks that fit in the register")
	}
	ringBurst(record, value, register, head, tail)
}

//go:noescape
func ringBurst(record *uint32, value uint32, register, head, tail []byte)

// Publish stores value in record, a word of ordinary memory that a device or
// another thread reads, after all earlier loads and stores are complete.
func Publish(record *uint32, value uint32) { publish(record, value) }

// Acquire keeps later loads from being made before earlier ones. Call it between
// the atomic load that shows a device has filled a buffer and reading that buffer.
func Acquire() { acquire() }
