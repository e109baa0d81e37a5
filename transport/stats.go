package transport

import (
	"log/slog"
	"os"
	"time"

	"github.com/ringlane/ringlane/internal/environ"
	"github.com/ringlane/ringlane/transport/internal/connect"
	"github.com/ringlane/ringlane/transport/internal/reason"
	"github.com/ringlane/ringlane/transport/internal/stream"
)

// Stats counts what one connection has done, or all on one link.
type Stats struct {
	BytesRead    uint64 `json:"bytes_read"`
	BytesWritten uint64 `json:"bytes_written"`
	// Stalls counts the times that a write found a fast link's ring full.
	Stalls uint64 `json:"stalls"`
	// Sleeps counts the times that a call on a fast link slept in place of spinning.
	Sleeps uint64 `json:"sleeps"`
	// LockedBytes is the memory now pinned for an RDMA device.
	LockedBytes uint64 `json:"locked_bytes"`
	// Moves counts a connection's changes of link. For a link, it counts the moves onto it.
	Moves uint64 `json:"moves"`
	// LastMove is the reason for a connection's latest move, if it has made one.
	// [Conn.Moves] has the details.
	LastMove Reason `json:"last_move,omitzero"`
}

func statsOf(c stream.Counts) Stats {
	return Stats{BytesRead: c.Read, BytesWritten: c.Written, Stalls: c.Stalls, Sleeps: c.Sleeps, LockedBytes: c.Locked}
}

// Stats returns the connection's counters, for all of its links together. It
// never waits, and works after Close too.
func (c *Conn) Stats() Stats { return connStats(c.conn) }

func connStats(c *connect.Conn) Stats {
	s := statsOf(c.Counts())
	var last reason.Kind
	s.Moves, last = c.MoveCount()
	s.LastMove = Reason(last)
	return s
}

// A Move is one change of a connection's link.
type Move struct {
	Time     time.Time
	From, To Link
	Reason   Reason
	// Err says what ended the old link. It is nil for a move onto a fast link.
	Err error
}

// Moves returns the connection's last 16 changes of link, oldest first. A
// connection on a "tcp" network starts on tcp, so its first is to a fast link.
func (c *Conn) Moves() (moves []Move) {
	for _, m := range c.conn.Moves() {
		moves = append(moves, Move{Time: m.Time, From: Link(m.From), To: Link(m.To), Reason: Reason(m.Reason), Err: m.Err})
	}
	return moves
}

// LinkStats counts what all of a process's connections, past and present, have
// done while they were on one link.
type LinkStats struct {
	Stats
	// Open is the number of connections now on the link, and Opened the number that
	// have ever been. The moment on tcp before a first fast link does not count.
	Open   uint64 `json:"open"`
	Opened uint64 `json:"opened"`
	// Fallbacks counts, by reason, the dials that passed this link over.
	Fallbacks map[Reason]uint64 `json:"fallbacks"`
	// Arrivals and Departures count, by reason, the moves onto this link and off it.
	Arrivals   map[Reason]uint64 `json:"arrivals"`
	Departures map[Reason]uint64 `json:"departures"`
}

// ProcessStats returns the process's counters for each link. It takes time in
// proportion to the number of open connections.
func ProcessStats() map[Link]LinkStats {
	byLink := make(map[Link]LinkStats, linkCount)
	for kind, t := range connect.ProcessTotals() {
		s := LinkStats{
			Stats: statsOf(t.Counts), Open: t.Open, Opened: t.Opened,
			Fallbacks: byReason(t.Fallbacks), Arrivals: byReason(t.Arrivals), Departures: byReason(t.Departures),
		}
		for _, n := range t.Arrivals {
			s.Moves += n
		}
		byLink[Link(kind)] = s
	}
	return byLink
}

func byReason(counts map[reason.Kind]uint64) map[Reason]uint64 {
	public := make(map[Reason]uint64, len(counts))
	for kind, n := range counts {
		public[Reason(kind)] = n
	}
	return public
}

// SetLogger sets where this package reports its choices and changes of link;
// nil, the default, reports nothing.
//
// New connections, their first move and expected fallbacks (a remote or plain TCP
// peer, no device, a link turned off) are at level Debug. Later moves are at level
// Info. A link that fails, a fallback that an operator can fix, and a misspelt
// RINGLANE_ variable are at level Warn.
func SetLogger(l *slog.Logger) {
	if connect.SetLogger(l); l == nil {
		return
	}
	for _, stray := range environ.Strays(os.Environ()) {
		l.Warn("ringlane: unknown variable", "name", stray.Name, "error", stray.String())
	}
}
