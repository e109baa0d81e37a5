//go:build linux

package ud

import (
	"container/list"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ringlane/ringlane/cm/sa"
	"github.com/ringlane/ringlane/verbs"
)

// peer is a queue pair that we have looked up or heard from, or a group we send to.
type peer struct {
	addr   netip.AddrPort // a group's has port 0
	origin origin
	mtu    int
	seen   time.Duration // when a look-up or a datagram last vouched for it
	// A peer lasts for ever if it cannot be looked up: a group, or a sender whose
	// address is a stand-in.
	lasting bool
	lost    atomic.Bool    // a group whose membership has failed
	path    *sa.PathRecord // on InfiniBand, what the subnet administrator last said
	noPorts bool           // it sends no ports, so it is taken to expect none

	// handle is nil until a peer that was only heard is written to. It is then made
	// from the completion and routing header that we kept.
	handle *handle
	wc     verbs.WC
	grh    [verbs.GRHSize]byte

	use *list.Element
}

// peers is a bounded table of peers. Its methods need mu.
type peers struct {
	mu       sync.Mutex
	byAddr   map[netip.AddrPort]*peer
	byOrigin map[origin]*peer
	byUse    list.List // of *peer, the most recent first
	lookups  map[netip.AddrPort]*lookup
	handles  handleSet

	mtu   int // see attachment.mtu
	mtuAt time.Duration
}

func (t *peers) init() {
	t.byAddr, t.byOrigin, t.lookups = map[netip.AddrPort]*peer{}, map[origin]*peer{}, map[netip.AddrPort]*lookup{}
}

// add puts p in the place of any peer with its address, forgetting the least
// recently used one if there would be more than limit.
func (t *peers) add(p *peer, limit int) {
	if old := t.byAddr[p.addr]; old != nil {
		t.remove(old)
	}
	if len(t.byAddr) >= limit {
		t.remove(t.byUse.Back().Value.(*peer))
	}
	t.byAddr[p.addr], t.byOrigin[p.origin], p.use = p, p, t.byUse.PushFront(p)
}

func (t *peers) remove(p *peer) {
	delete(t.byAddr, p.addr)
	if t.byOrigin[p.origin] == p {
		delete(t.byOrigin, p.origin)
	}
	t.byUse.Remove(p.use)
	p.handle.release()
}

// clear forgets every peer, and leaves their handles to closeAll.
func (t *peers) clear() {
	clear(t.byAddr)
	clear(t.byOrigin)
	t.byUse.Init()
}

// learn notes that a datagram has come, and returns the address to report for it.
// port is 0 if the sender stated none.
func (a *attachment) learn(from origin, port uint16, wc *verbs.WC, grh []byte, now time.Duration) netip.AddrPort {
	t := &a.peers
	t.mu.Lock()
	defer t.mu.Unlock()
	if p := t.byOrigin[from]; p != nil && (port == 0 || port == p.addr.Port()) {
		p.seen = now
		t.byUse.MoveToFront(p.use)
		return p.addr
	}
	p := &peer{origin: from, mtu: largestMTU, seen: now, lasting: port == 0 || !a.roce, noPorts: port == 0, wc: *wc}
	copy(p.grh[:], grh)
	if port == 0 {
		port = standInPort(from.qpn)
	}
	p.addr = netip.AddrPortFrom(from.node, port)
	t.add(p, a.cfg.MaxPeers)
	return p.addr
}

// mtu returns the lesser of our port's MTU and our interface's. It is read again
// from time to time, because a datagram above it is dropped with no error. The caller holds peers.mu.
func (a *attachment) mtu(now time.Duration) int {
	t := &a.peers
	if now-t.mtuAt > a.cfg.PeerLifetime {
		t.mtuAt = now
		if port, err := a.device.QueryPort(a.port); err == nil { // else the write will say what is wrong
			t.mtu = min(port.ActiveMTU.Bytes(), interfaceMTU(a.gid))
		}
	}
	return t.mtu
}

func (a *attachment) knows(addr netip.AddrPort) bool {
	a.peers.mu.Lock()
	defer a.peers.mu.Unlock()
	return a.peers.byAddr[addr] != nil
}
