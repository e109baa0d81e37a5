//go:build linux

package ud

import (
	"cmp"
	"net"
	"sync"
	"sync/atomic"

	"github.com/ringlane/ringlane/cm"
	"github.com/ringlane/ringlane/verbs"
)

// handle is an address handle, shared by a peer and the sends in flight to it. The
// last of them to let go destroys it.
type handle struct {
	ah     *verbs.AH
	member *cm.ID // holds a send-only membership for as long, or is nil
	refs   atomic.Int32
	set    *handleSet
}

// handleSet knows every handle of a link, so that Close need not wait for writers
// that are about to fail.
type handleSet struct {
	mu  sync.RWMutex // read-locked while a handle is made, which can take a second
	all sync.Map     // of *handle
	end bool
}

// newHandle returns a handle with one reference.
func (a *attachment) newHandle(path verbs.AHAttr, member *cm.ID) (*handle, error) {
	set := &a.peers.handles
	set.mu.RLock()
	defer set.mu.RUnlock()
	if set.end {
		return nil, net.ErrClosed
	}
	path.TrafficClass = cmp.Or(a.cfg.TrafficClass, path.TrafficClass)
	ah, err := a.pd.CreateAH(path)
	if err != nil {
		return nil, err
	}
	h := &handle{ah: ah, member: member, set: set}
	h.refs.Store(1)
	set.all.Store(h, nil)
	return h, nil
}

func (h *handle) hold() *handle {
	h.refs.Add(1)
	return h
}

// release lets go of a reference. A nil handle has none.
func (h *handle) release() {
	if h != nil && h.refs.Add(-1) == 0 {
		h.destroy()
	}
}

// destroy may run twice. It fails only for a device that is gone, which other
// calls report.
func (h *handle) destroy() {
	_ = h.ah.Close()
	if h.member != nil {
		_ = h.member.Close()
	}
	h.set.all.Delete(h)
}

func (s *handleSet) closeAll() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.end = true
	for h := range s.all.Range {
		h.(*handle).destroy()
	}
}
