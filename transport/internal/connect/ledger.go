package connect

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ringlane/ringlane/transport/internal/link"
	"github.com/ringlane/ringlane/transport/internal/reason"
	"github.com/ringlane/ringlane/transport/internal/stream"
)

// Totals counts what all of a process's connections have done on one link.
type Totals struct {
	stream.Counts
	Open, Opened uint64
	// Fallbacks counts the dials that passed the link over, and Arrivals and
	// Departures the moves onto it and off it.
	Fallbacks, Arrivals, Departures map[reason.Kind]uint64
}

// An account divides one connection's counts among the links that it has been on.
type account struct {
	link   link.Kind
	before stream.Counts // the connection's counts when it came to link
	past   [link.Kinds]stream.Counts
	used   [link.Kinds]bool
	moves  uint64
	// graceUntil is the time up to which a connection that waits for its first
	// lane does not count as having been on TCP.
	graceUntil time.Time
}

func (a *account) move(m Move, now stream.Counts) {
	a.past, a.used = a.split(now, m.Time.After(a.graceUntil))
	a.link, a.before, a.graceUntil = m.To, now, time.Time{}
	a.moves++
}

func (a *account) split(now stream.Counts, counted bool) (counts [link.Kinds]stream.Counts, used [link.Kinds]bool) {
	counts, used = a.past, a.used
	c := &counts[a.link]
	c.Read += now.Read - a.before.Read
	c.Written += now.Written - a.before.Written
	c.Stalls += now.Stalls - a.before.Stalls
	c.Sleeps += now.Sleeps - a.before.Sleeps
	used[a.link] = used[a.link] || counted
	return counts, used
}

// addTo adds the connection's share to the totals.
func (c *Conn) addTo(totals *[link.Kinds]Totals, open bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	now := c.Counts()
	counts, used := c.account.split(now, !open || time.Now().After(c.account.graceUntil))
	for kind, add := range counts {
		t := &totals[kind]
		t.Read, t.Written, t.Stalls, t.Sleeps = t.Read+add.Read, t.Written+add.Written, t.Stalls+add.Stalls, t.Sleeps+add.Sleeps
		if used[kind] {
			t.Opened++
		}
	}
	if open {
		totals[c.account.link].Open++
		totals[link.RDMA].Locked += now.Locked
	}
}

// A ledger holds the open connections and the sums for the closed ones.
type ledger struct {
	mu     sync.Mutex
	open   map[*Conn]func() // what to call when each is closed
	totals [link.Kinds]Totals
}

var process = ledger{open: map[*Conn]func(){}}

// Register puts a connection on the process's list as it is handed to the
// program. closed, which may be nil, is called when it comes off.
func Register(c *Conn, closed func()) {
	process.mu.Lock()
	process.open[c] = closed
	process.mu.Unlock()
	if log := logger.Load(); log != nil {
		log.Debug("ringlane: connection open", "link", link.Names[c.Link()], "local", c.Local.String(), "remote", c.Remote.String())
	}
}

func (l *ledger) remove(c *Conn) {
	l.mu.Lock()
	closed, ok := l.open[c]
	if ok {
		delete(l.open, c)
		c.addTo(&l.totals, false)
	}
	l.mu.Unlock()
	if closed != nil {
		closed()
	}
}

// Open returns the process's open connections, oldest first.
func Open() []*Conn {
	process.mu.Lock()
	open := slices.Collect(maps.Keys(process.open))
	process.mu.Unlock()
	slices.SortFunc(open, func(a, b *Conn) int { return a.Opened.Compare(b.Opened) })
	return open
}

// ProcessTotals returns the process's counters for each link.
func ProcessTotals() [link.Kinds]Totals {
	process.mu.Lock()
	totals, open := process.totals, slices.Collect(maps.Keys(process.open))
	for kind := range totals {
		t := &totals[kind]
		t.Fallbacks, t.Arrivals, t.Departures = maps.Clone(t.Fallbacks), maps.Clone(t.Arrivals), maps.Clone(t.Departures)
	}
	process.mu.Unlock()
	for _, c := range open {
		c.addTo(&totals, true)
	}
	return totals
}

func count(counts *map[reason.Kind]uint64, why reason.Kind) {
	if *counts == nil {
		*counts = map[reason.Kind]uint64{}
	}
	(*counts)[why]++
}

// passedOver records the outcome of a dial's first choice of link.
func (l *ledger) passedOver(c *Conn) {
	failures := c.Failures()
	l.mu.Lock()
	for kind, err := range failures {
		if err != nil {
			count(&l.totals[kind].Fallbacks, reason.KindOf(err))
		}
	}
	l.mu.Unlock()
	if log := logger.Load(); log != nil {
		logFailures(log, c.Remote.String(), failures)
	}
}

func (l *ledger) moved(c *Conn, m Move) {
	l.mu.Lock()
	count(&l.totals[m.From].Departures, m.Reason)
	count(&l.totals[m.To].Arrivals, m.Reason)
	l.mu.Unlock()
	log := logger.Load()
	if log == nil {
		return
	}
	level := slog.LevelInfo
	switch m.Reason {
	case reason.Greeted:
		level = slog.LevelDebug
	case reason.Failed:
		level = slog.LevelWarn
	}
	attrs := []slog.Attr{
		slog.String("from", link.Names[m.From]), slog.String("to", link.Names[m.To]), slog.String("reason", string(m.Reason)),
		slog.String("local", c.Local.String()), slog.String("remote", c.Remote.String()),
	}
	if m.Err != nil {
		attrs = append(attrs, slog.Any("error", m.Err))
	}
	log.LogAttrs(context.Background(), level, "ringlane: connection moved", attrs...)
}

var logger atomic.Pointer[slog.Logger]

// SetLogger sets where choices and changes of link are reported, or nowhere for nil.
func SetLogger(l *slog.Logger) { logger.Store(l) }

// expected lists the reasons that need no operator.
var expected = []reason.Kind{reason.Disabled, reason.Route, reason.NoDevice, reason.Peer, reason.Short}

func logFailures(log *slog.Logger, address string, failures Failures) {
	for kind, err := range failures {
		if err == nil {
			continue
		}
		why, level := reason.KindOf(err), slog.LevelWarn
		if slices.Contains(expected, why) {
			level = slog.LevelDebug
		}
		log.Log(context.Background(), level, "ringlane: link not used", "link", link.Names[kind], "reason", string(why), "address", address, "error", err)
	}
}
