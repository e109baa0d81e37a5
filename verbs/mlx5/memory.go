//go:build linux && (amd64 || arm64)

package mlx5

import (
	"encoding/binary"
	"errors"
	"io"
	"math/bits"
	"os"
	"sync"

	"github.com/ringlane/ringlane/mmap"
)

// Everything that the card reads or writes is big-endian.
var be = binary.BigEndian

// bigEndian returns the word whose bytes in memory are v, big-endian.
// Both supported architectures are little-endian.
func bigEndian(v uint32) uint32 { return bits.ReverseBytes32(v) }

// lineSize keeps words that different processors write out of each other's cache lines.
const lineSize = 128

func roundUp(n, unit int) int { return (n + unit - 1) / unit * unit }

// powerOfTwo returns the least power of two that is at least n, which must be positive.
func powerOfTwo(n int) int { return 1 << bits.Len(uint(n-1)) }

// A record is a doorbell record: two words of host memory from which the card
// learns how far software has got in a queue.
type record [2]uint32

// The words of a record.
const (
	recordRecv     = 0 // QP and SRQ: receives posted
	recordSend     = 1 // QP: send blocks posted
	recordConsumed = 0 // CQ: completions polled
	recordArm      = 1 // CQ: the latest arm request
)

// A recordPool packs records into shared pages. The kernel pins each page once,
// however many records it holds, which spares the locked-memory limit.
type recordPool struct {
	mu    sync.Mutex
	pages []*mmap.Mapping
	free  []*record
}

func (p *recordPool) take() (*record, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.free) == 0 {
		m, err := mmap.Anonymous(os.Getpagesize())
		if err != nil {
			return nil, err
		}
		p.pages = append(p.pages, m)
		for page := m.Bytes(); len(page) > 0; page = page[lineSize:] {
			p.free = append(p.free, word[record](page))
		}
	}
	r := p.free[len(p.free)-1]
	p.free = p.free[:len(p.free)-1]
	*r = record{}
	return r, nil
}

func (p *recordPool) release(r *record) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.free = append(p.free, r)
}

func (p *recordPool) unmap() (err error) {
	for _, m := range p.pages {
		err = errors.Join(err, m.Close())
	}
	return err
}

// queueMemory is the buffer and doorbell record of a CQ, QP or SRQ.
type queueMemory struct {
	mapping *mmap.Mapping
	record  *record
	pool    *recordPool
}

func (p *recordPool) newQueue(size int) (queueMemory, error) {
	m, err := mmap.Anonymous(size)
	if err != nil {
		return queueMemory{}, err
	}
	r, err := p.take()
	if err != nil {
		return queueMemory{}, errors.Join(err, m.Close())
	}
	return queueMemory{m, r, p}, nil
}

func (m *queueMemory) bufferAddress() uint64 { return address(&m.mapping.Bytes()[0]) }
func (m *queueMemory) recordAddress() uint64 { return address(m.record) }

// free must not be called while the card may still use the memory.
func (m *queueMemory) free() error {
	m.pool.release(m.record)
	return m.mapping.Close()
}

// freeAfter destroys the kernel's object and, if that worked, frees its memory.
func (m *queueMemory) freeAfter(object io.Closer) error {
	if err := object.Close(); err != nil {
		return err
	}
	return m.free()
}
