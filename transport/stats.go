package transport

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
)

// Stats counts what one connection has done, or all on one link.
type Stats struct {
	BytesRead    uint64 `json:"bytes_read"`
	BytesWritten uint64 `json:"bytes_written"`
	// Stalls counts the times that a write found no room. It is 0 on tcp.
	Stalls uint64 `json:"stalls"`
	// Sleeps counts the times that a call slept in place of spinning. It is 0 on tcp.
	Sleeps uint64 `json:"sleeps"`
	// LockedBytes is the memory now pinned for an RDMA device.
	LockedBytes uint64 `json:"locked_bytes"`
}

func (s *Stats) add(other Stats) {
	s.BytesRead += other.BytesRead
	s.BytesWritten += other.BytesWritten
	s.Stalls += other.Stalls
	s.Sleeps += other.Sleeps
	s.LockedBytes += other.LockedBytes
}

// Stats returns the connection's counters. It works after Close too.
func (c *Conn) Stats() Stats { return c.stats() }

func (e *endpoint) stats() (s Stats) {
	s.BytesRead, s.BytesWritten = e.carrier.Bytes()
	s.Stalls, s.Sleeps = e.carrier.Waits()
	if pinned, ok := e.carrier.(interface{ LockedBytes() int }); ok {
		s.LockedBytes = uint64(pinned.LockedBytes())
	}
	return s
}

// LinkStats counts all of a process's connections on one link, past and present.
type LinkStats struct {
	Stats
	// Open is the number of connections now open, and Opened the number ever.
	Open   uint64 `json:"open"`
	Opened uint64 `json:"opened"`
	// Fallbacks counts, by reason, the dials that passed this link over.
	Fallbacks map[Reason]uint64 `json:"fallbacks"`
}

// ProcessStats returns the process's counters for each link. It takes time in
// proportion to the number of open connections.
func ProcessStats() map[Link]LinkStats {
	totals.mu.Lock()
	links, open := totals.links, slices.Collect(maps.Keys(totals.open))
	for link := range links {
		links[link].Fallbacks = map[Reason]uint64{}
		maps.Copy(links[link].Fallbacks, totals.links[link].Fallbacks)
	}
	totals.mu.Unlock()

	for _, e := range open {
		links[e.link].Open++
		links[e.link].add(e.stats())
	}
	byLink := make(map[Link]LinkStats, linkCount)
	for link, s := range links {
		byLink[Link(link)] = s
	}
	return byLink
}

// ledger holds the open connections and the sums for the closed ones.
type ledger struct {
	mu    sync.Mutex
	open  map[*endpoint]struct{}
	links [linkCount]LinkStats
}

var totals = ledger{open: map[*endpoint]struct{}{}}

func (l *ledger) add(e *endpoint) {
	l.mu.Lock()
	l.open[e] = struct{}{}
	l.links[e.link].Opened++
	for _, f := range e.fallback {
		if l.links[f.Link].Fallbacks == nil {
			l.links[f.Link].Fallbacks = map[Reason]uint64{}
		}
		l.links[f.Link].Fallbacks[f.Reason]++
	}
	l.mu.Unlock()

	if log := logger.Load(); log != nil {
		logFallbacks(log, e.remote.String(), e.fallback)
		log.Debug("ringlane: connection open", "link", e.link.String(), "local", e.local.String(), "remote", e.remote.String())
	}
}

func (l *ledger) remove(e *endpoint) {
	final := e.stats()
	l.mu.Lock()
	defer l.mu.Unlock()
	if _, ok := l.open[e]; ok {
		delete(l.open, e)
		l.links[e.link].add(final)
	}
}

var logger atomic.Pointer[slog.Logger]

// SetLogger sets where this package reports its choice of links; nil, the
// default, reports nothing. New connections and expected fallbacks (a remote
// or plain TCP peer, no device, a link turned off) are at level Debug. Other
// fallbacks, which an operator can cure, are at level Warn.
func SetLogger(l *slog.Logger) { logger.Store(l) }

func logFallbacks(log *slog.Logger, address string, fallbacks []*LinkError) {
	for _, f := range fallbacks {
		level := slog.LevelWarn
		if slices.Contains([]Reason{ReasonDisabled, ReasonRoute, ReasonNoDevice, ReasonPeer}, f.Reason) {
			level = slog.LevelDebug
		}
		log.Log(context.Background(), level, "ringlane: link not used",
			"link", f.Link.String(), "reason", string(f.Reason), "address", address, "error", f.Err)
	}
}
