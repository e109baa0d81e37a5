//go:build linux && (amd64 || arm64)

package mlx5

import (
	"errors"
	"sync"

	"github.com/ringlane/ringlane/internal/abi"
	"github.com/ringlane/ringlane/internal/uverbs"
	"github.com/ringlane/ringlane/mmap"
	"github.com/ringlane/ringlane/verbs/provider"
)

// srqLink is the offset, in an entry's first segment, of the next entry's 16-bit index.
const srqLink = 2

// An srq's entries complete in any order, so they form a linked list, which the
// card follows. Those from head to tail are free. The tail is never posted, so
// that its link can be set before the card reads it.
type srq struct {
	*uverbs.SRQ
	mem    queueMemory
	ring   []byte
	stride int

	mu         sync.Mutex // every CQ that the queue completes to frees entries
	ids        []uint64
	head, tail int
	posted     uint16
}

func (p *pd) CreateSRQ(cfg provider.SRQConfig) (provider.SRQ, error) {
	limits := &p.ctx.limits
	entries, stride := powerOfTwo(cfg.MaxWR+1), powerOfTwo((1+cfg.MaxSGE)*segmentSize)
	if most := min(int(limits.MaxSRQRecvWR), 1<<16); entries > most || stride > int(limits.MaxRQDescSz) {
		return nil, invalid("a shared receive queue holds at most %d requests of %d scatter-gather entries, not %d of %d",
			most-1, limits.MaxRQDescSz/segmentSize-1, cfg.MaxWR, cfg.MaxSGE)
	}
	mem, err := p.ctx.records.newQueue(entries * stride)
	if err != nil {
		return nil, err
	}
	s := &srq{mem: mem, ring: mem.mapping.Bytes(), stride: stride, ids: make([]uint64, entries)}
	for i := 1; i < entries; i++ {
		s.free(i)
	}

	req := abi.MLX5CreateSRQ{BufAddr: mem.bufferAddress(), DBAddr: mem.recordAddress()}
	var resp abi.MLX5CreateSRQResp
	cfg.MaxWR, cfg.MaxSGE = s.Cap() // from which the kernel derives the same layout
	if s.SRQ, err = p.NewSRQ(cfg, uverbs.Driver{Req: abi.Bytes(&req), Resp: abi.Bytes(&resp)}); err != nil {
		return nil, errors.Join(err, mem.free())
	}
	return s, nil
}

func (s *srq) Cap() (maxWR, maxSGE int) { return len(s.ids) - 1, s.stride/segmentSize - 1 }
func (s *srq) Close() error             { return s.mem.freeAfter(s.SRQ) }

func (s *srq) entry(i int) []byte { return s.ring[i*s.stride:][:s.stride] }

func (s *srq) PostRecv(wrs []provider.RecvWR) (n int, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, maxSGE := s.Cap(); n < len(wrs); n++ {
		wr := &wrs[n]
		if _, err = wr.Check(maxSGE); err != nil {
			break
		}
		if s.head == s.tail {
			err = provider.ErrQueueFull
			break
		}
		e := s.entry(s.head)
		putScatterList(e[segmentSize:], wr.SGL)
		s.ids[s.head] = wr.ID
		s.head = int(be.Uint16(e[srqLink:])) & (len(s.ids) - 1)
	}
	if n > 0 {
		s.posted += uint16(n)
		mmap.Publish(&s.mem.record[recordRecv], bigEndian(uint32(s.posted)))
	}
	return n, err
}

// complete returns the id of the receive in an entry, and frees the entry.
func (s *srq) complete(index uint16) uint64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	i := int(index) & (len(s.ids) - 1)
	s.free(i)
	return s.ids[i]
}

func (s *srq) free(i int) {
	be.PutUint16(s.entry(s.tail)[srqLink:], uint16(i))
	s.tail = i
}
