//go:build linux && (amd64 || arm64)

package mlx5

import (
	"encoding/binary"
	"errors"
	"io"
	"math/bits"
	"os"
	"slices"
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
// however many records it holds, which spares the locked-memory limit. A page
// is unmapped with its last record.
type recordPool struct {
	mu      sync.Mutex
	notFull []*recordPage
}

type recordPage struct {
	mapping *mmap.Mapping
	free    []*record
	used    int
}

func (p *recordPool) take() (*record, *recordPage, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.notFull) == 0 {
		m, err := mmap.Anonymous(os.Getpagesize())
		if err != nil {
			return nil, nil, err
		}
		page := &recordPage{mapping: m}
		for line := range slices.Chunk(m.Bytes(), lineSize) {
			page.free = append(page.free, word[record](line))
		}
		p.notFull = append(p.notFull, page)
	}
	page := p.notFull[0]
	r := page.free[len(page.free)-1]
	page.free, page.used = page.free[:len(page.free)-1], page.used+1
	if len(page.free) == 0 {
		p.notFull = p.notFull[1:]
	}
	*r = record{}
	return r, page, nil
}

func (p *recordPool) release(r *record, page *recordPage) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(page.free) == 0 {
		p.notFull = append(p.notFull, page)
	}
	page.free, page.used = append(page.free, r), page.used-1
	if page.used > 0 {
		return nil
	}
	p.notFull = slices.DeleteFunc(p.notFull, func(other *recordPage) bool { return other == page })
	return page.mapping.Close()
}

// queueMemory is the buffer and doorbell record of a CQ, QP or SRQ.
type queueMemory struct {
	mapping *mmap.Mapping
	record  *record
	page    *recordPage
	pool    *recordPool
}

func (p *recordPool) newQueue(size int) (queueMemory, error) {
	m, err := mmap.Anonymous(size)
	if err != nil {
		return queueMemory{}, err
	}
	// Some drivers would pin the shared zero page in place of one that has never been written.
	clear(m.Bytes())
	r, page, err := p.take()
	if err != nil {
		return queueMemory{}, errors.Join(err, m.Close())
	}
	return queueMemory{m, r, page, p}, nil
}

func (m *queueMemory) bufferAddress() uint64 { return address(&m.mapping.Bytes()[0]) }
func (m *queueMemory) recordAddress() uint64 { return address(m.record) }

// free must not be called while the card may still use the memory.
func (m *queueMemory) free() error {
	return errors.Join(m.pool.release(m.record, m.page), m.mapping.Close())
}

// freeAfter destroys the kernel's object and, if that worked, frees its memory.
func (m *queueMemory) freeAfter(object io.Closer) error {
	if err := object.Close(); err != nil {
		return err
	}
	return m.free()
}
