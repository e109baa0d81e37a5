//go:build linux

package rxe

import (
	"fmt"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/internal/kernel"
)

// A queue is a ring of slots shared with the kernel (sw/rxe/rxe_queue.h).
//
// Only the producer stores its index, after filling the slots before it. Only
// the consumer stores its index, after its last use of the slots before it.
// Both are stored masked and equal means empty, so one slot stays unused.
type queue struct {
	mapping kernel.Mapping
	header  *abi.RXEQueueBuf
	slots   []byte
	shift   uint32
	mask    uint32
}

// mapFrom maps the queue and checks that its slots hold slotSize bytes.
func (q *queue) mapFrom(file kernel.Verbs, info abi.RXEMapInfo, slotSize int) (err error) {
	const headerSize = int(unsafe.Sizeof(*q.header))
	if q.mapping, err = file.Map(int64(info.Offset), int(info.Size), unix.PROT_READ|unix.PROT_WRITE); err != nil {
		return err
	}
	if mem := q.mapping.Bytes(); len(mem) > headerSize {
		q.header, q.slots = (*abi.RXEQueueBuf)(unsafe.Pointer(&mem[0])), mem[headerSize:]
		q.shift, q.mask = q.header.Log2ElemSize, q.header.IndexMask
	}
	if q.shift > 16 || 1<<q.shift < slotSize || q.mask&(q.mask+1) != 0 || (int(q.mask)+1)<<q.shift > len(q.slots) {
		return fmt.Errorf("rxe: the kernel's queue does not hold slots of %d bytes: %w", slotSize, unix.EPROTO)
	}
	return nil
}

func (q *queue) producer() uint32 { return atomic.LoadUint32(&q.header.ProducerIndex) & q.mask }
func (q *queue) consumer() uint32 { return atomic.LoadUint32(&q.header.ConsumerIndex) & q.mask }
func (q *queue) produce(i uint32) { atomic.StoreUint32(&q.header.ProducerIndex, i&q.mask) }
func (q *queue) consume(i uint32) { atomic.StoreUint32(&q.header.ConsumerIndex, i&q.mask) }

// room returns how many slots the producer, which is at index i, may fill.
func (q *queue) room(i uint32) int { return int((q.consumer() - i - 1) & q.mask) }

// slot returns slot i as a T and the bytes that follow it.
func slot[T any](q *queue, i uint32) (*T, []byte) {
	b := q.slots[int(i&q.mask)<<q.shift:][:1<<q.shift]
	head := (*T)(unsafe.Pointer(&b[0]))
	return head, b[unsafe.Sizeof(*head):]
}

const (
	sendSize = int(unsafe.Sizeof(abi.RXESendWQE{}))
	recvSize = int(unsafe.Sizeof(abi.RXERecvWQE{}))
	sgeSize  = int(unsafe.Sizeof(abi.RXESGE{}))
	wcSize   = int(unsafe.Sizeof(abi.WC{}))
)
