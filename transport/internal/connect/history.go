//go:build linux

package connect

import (
	"net/netip"
	"sync"
	"syscall"
	"time"

	"github.com/ringlane/ringlane/transport/internal/hostnet"
	"github.com/ringlane/ringlane/transport/internal/reason"
)

const (
	// A connection is short if the dialer closes it within shortWithin. After
	// manyShort of them, new ones to that address get no lane until they are busy
	// or have lasted for matureAfter. A longer one takes longWeight off the count.
	shortWithin = 100 * time.Millisecond
	manyShort   = 16
	longWeight  = 4
	matureAfter = time.Second

	// silenceMemory is how long dials do not wait at an address that sent no
	// greeting, or one that led nowhere.
	silenceMemory = time.Minute
	// After manyPlain connections in a row that a server has answered with no greeting, dials to it
	// go unmarked for plainMemory. So frequent dials cost little more than package net's, and a
	// Ringlane server that takes over the address is noticed in that time.
	manyPlain   = 16
	plainMemory = 100 * time.Millisecond
	// fullMemory is how long only busy connections try for a lane after a budget was found spent.
	fullMemory = time.Second
	// routeMemory is how long the answer to a route lookup is used.
	routeMemory = 5 * time.Second

	// The time before a failed or lost lane is tried again doubles from minBackoff.
	minBackoff        = 250 * time.Millisecond
	maxBackoff        = 8 * time.Second
	maxStoppedBackoff = time.Minute

	maxRemembered = 16 << 10
)

// A memo is a bounded map that is safe for concurrent use.
type memo[K comparable, V any] struct {
	mu     sync.Mutex
	values map[K]*V
}

// get returns the key's value, which is new and zero if the key has been forgotten.
func (m *memo[K, V]) get(key K) *V {
	m.mu.Lock()
	defer m.mu.Unlock()
	v := m.values[key]
	if v == nil {
		if m.values == nil || len(m.values) >= maxRemembered {
			m.values = map[K]*V{}
		}
		v = new(V)
		m.values[key] = v
	}
	return v
}

type cachedRoute struct {
	sync.Mutex
	route hostnet.Route
	until time.Time
}

var routes memo[netip.Addr, cachedRoute]

// routeTo looks up the route to an address. The answer only decides whether a
// fast link is tried, so an old one does no harm.
func routeTo(ip netip.Addr) (hostnet.Route, error) {
	if ip.IsLoopback() {
		return hostnet.RouteTo(ip)
	}
	c := routes.get(ip)
	c.Lock()
	defer c.Unlock()
	if now := time.Now(); now.After(c.until) {
		route, err := hostnet.RouteTo(ip)
		if err != nil {
			return route, reason.New(reason.Route, "%w", err)
		}
		c.route, c.until = route, now.Add(routeMemory)
	}
	return c.route, nil
}

// A history is what dials have learnt about one address.
type history struct {
	mu      sync.Mutex
	shorts  int
	lastUse time.Time

	plains     int
	plainUntil time.Time

	silentUntil time.Time // no greeting is to be expected at once
	slowUntil   time.Time // one will come, but is not worth waiting for
	alwaysWait  time.Time // until when the listener is known to take no plain TCP

	// A listener of the first release that takes no plain TCP resets it, and a busy host can delay that.
	resets        bool      // the listener may be one, so dials wait for the reset
	takesTCPUntil time.Time // such a wait has brought nothing

	// What kept the last connection from its lane, and until when others need not try.
	failures  Failures
	notBefore time.Time
	backoff   time.Duration
	full      bool // a budget was spent, which does not stop a busy connection

	nextPath   int
	failedPath map[netip.Addr]time.Time
}

// A historyKey tells apart the dials that would fare differently at one address.
type historyKey struct {
	address     netip.AddrPort
	listener    uint64 // one of this process, as against earlier ones on its port
	dir, fabric string
}

var histories memo[historyKey, history]

var errShort = reason.New(reason.Short, "recent connections to this address were short, so this one gets a lane once it is busy or a second old")

// plan says how a new dial begins: whether it asks for a lane at once, and whether Dial waits for that.
// If it does not ask, the failures may say why.
func (h *history) plan(now time.Time) (eager, wait bool, why Failures) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if now.Sub(h.lastUse) > silenceMemory {
		h.shorts = 0
	}
	h.lastUse = now
	if h.resets || now.Before(h.alwaysWait) {
		return true, true, why
	}
	switch {
	case now.Before(h.silentUntil):
		return false, false, h.failures
	case h.shorts >= manyShort:
		why.fill(errShort)
		return false, false, why
	case now.Before(h.notBefore):
		return false, false, h.failures
	}
	return true, now.After(h.slowUntil), why
}

// greeted notes that the address has a Ringlane listener.
func (h *history) greeted(g *greeting, timely bool) (short bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.plains, h.plainUntil, h.resets = 0, time.Time{}, false
	switch {
	case g.flags&laneForLife != 0:
		h.alwaysWait = time.Now().Add(silenceMemory)
	case g.flags&defersAccept != 0:
		h.silentUntil = time.Now().Add(silenceMemory)
	default:
		h.silentUntil, h.alwaysWait = time.Time{}, time.Time{}
	}
	if timely {
		h.slowUntil = time.Time{}
	}
	return h.shorts >= manyShort
}

var errPlain = reason.New(reason.Peer, "%w: the server has just answered many connections without a greeting (it needs transport.Listen or transport.Wrap with a fast link, no proxy in between, and a path that keeps the TTL and DSCP marks)", syscall.ECONNREFUSED)

// answeredPlainly notes that a server's first bytes were not a greeting.
func (h *history) answeredPlainly() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.resets = false
	if h.plains = min(h.plains+1, manyPlain); h.plains == manyPlain {
		h.plainUntil = time.Now().Add(plainMemory)
	}
}

func (h *history) isPlain(now time.Time) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return now.Before(h.plainUntil)
}

// resetUnanswered notes that a connection was reset before its first byte.
// A server that has answered others is not taken for a listener of the first release.
func (h *history) resetUnanswered() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.resets = h.resets || h.plains == 0 && time.Now().After(h.takesTCPUntil)
}

// setResets notes what a dial has found out about a listener that may reset plain TCP.
func (h *history) setResets(resets bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.resets = resets; !resets {
		h.takesTCPUntil = time.Now().Add(silenceMemory)
	}
}

func (h *history) mayReset() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.resets
}

// remember sets one of the history's times to the end of the memory of a silence.
func (h *history) remember(until *time.Time) {
	h.mu.Lock()
	defer h.mu.Unlock()
	*until = time.Now().Add(silenceMemory)
}

// ended notes how long a connection has lasted.
func (h *history) ended(age time.Duration) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if age < shortWithin {
		h.shorts = min(h.shorts+1, 2*manyShort)
	} else {
		h.shorts = max(h.shorts-longWeight, 0)
	}
}

// admit reports whether a connection may try for a lane now, and otherwise what
// stopped the last one. While tries fail, it lets one through for each back-off.
func (h *history) admit(urgent bool) (Failures, bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	now := time.Now()
	if now.Before(h.notBefore) && (!urgent || !h.full) {
		return h.failures, false
	}
	if !h.full && h.backoff > 0 {
		h.notBefore = now.Add(h.backoff)
	}
	return Failures{}, true
}

// tried notes the outcome of a try for a lane.
func (h *history) tried(f Failures, o outcome) {
	h.mu.Lock()
	defer h.mu.Unlock()
	now := time.Now()
	switch h.failures, h.full = f, o == noRoom; o {
	case attached:
		h.notBefore, h.backoff = time.Time{}, 0
	case noRoom:
		h.notBefore, h.backoff = now.Add(fullMemory), 0
	case failed:
		// Many connections fail together, and must not each double the wait.
		if now.After(h.notBefore) || h.backoff == 0 {
			h.backoff = min(max(2*h.backoff, minBackoff), maxBackoff)
		}
		h.notBefore = now.Add(h.backoff)
	case impossible:
		h.silentUntil = now.Add(silenceMemory)
	}
}

func (h *history) isSilent() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return time.Now().Before(h.silentUntil)
}
