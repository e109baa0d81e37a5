//go:build linux

package transport_test

import (
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/ringlane/ringlane/internal/testing/model"
	"github.com/ringlane/ringlane/internal/testing/proctest"
	st "github.com/ringlane/ringlane/internal/testing/streamtest"
	"github.com/ringlane/ringlane/transport"
)

// socketful is less than a new loopback connection of package net buffers, and more than any ring.
const socketful = 2 << 20

func writeThenRead(c net.Conn, seed int) st.Call {
	return st.Go(func() error {
		if _, err := c.Write(st.Bytes(seed, socketful)); err != nil {
			return err
		}
		_, err := st.ReadPattern(c, 1-seed, socketful)
		return err
	})
}

// Whatever a program can write before it reads on TCP, it can on every link.
func TestStreamWriteBeforeRead(t *testing.T) {
	onEveryLink(t, func(t *testing.T, l st.Link) {
		t.Run("BothEnds", func(t *testing.T) {
			a, b := l.Pair(t)
			first, second := writeThenRead(a, 0), writeThenRead(b, 1)
			st.Must(t, errors.Join(first.Wait(t), second.Wait(t)))
		})
		t.Run("NobodyReads", func(t *testing.T) {
			a, b := l.Pair(t)
			st.Must(t, st.Go(func() error { _, err := a.Write(st.Bytes(1, socketful)); return err }).Wait(t))
			_, err := st.ReadPattern(b, 1, socketful)
			st.Must(t, err)
		})
		t.Run("EarlyAnswer", func(t *testing.T) {
			a, b := l.Pair(t)
			_, err := b.Write(st.Bytes(2, 100))
			st.Must(t, errors.Join(err, b.CloseWrite()))
			_, err = st.CopyPattern(a, 1, socketful, 32<<10)
			st.Must(t, err)
			_, err = st.ReadPattern(a, 2, 100)
			st.Must(t, err)
		})
		if !l.HasRings() {
			return
		}
		t.Run("OnItsOwnNetwork", func(t *testing.T) {
			ln := listenOn(t, l.ListenConfig(), l.Name, l.Host+":0")
			a, err := l.Dialer().Dial(l.Name, ln.Addr().String())
			st.Must(t, err)
			first, second := writeThenRead(st.Keep(t, a), 0), writeThenRead(l.Accept(t, ln), 1)
			st.Must(t, errors.Join(first.Wait(t), second.Wait(t)))
			st.Equal(t, "the link", st.LinkOf(a), l.Name)
		})
		t.Run("HeldAndNobodyReads", func(t *testing.T) {
			l.Options.FixedLink = true
			a, b := l.Pair(t)
			for seed, idle := range []time.Duration{0, 400 * time.Millisecond} {
				time.Sleep(idle) // the reader's timer stops
				st.Must(t, st.Go(func() error { _, err := a.Write(st.Bytes(seed, socketful)); return err }).Wait(t))
				_, err := st.ReadPattern(b, seed, socketful)
				st.Must(t, err)
			}
			st.Equal(t, "the link", st.LinkOf(a), l.Name)
		})
	})
}

// A writer with a few bytes left goes on as soon as there is room for them.
func TestStreamWriterWakesForLittleRoom(t *testing.T) {
	onRingLinks(t, func(t *testing.T, l st.Link) {
		l.Options.FixedLink, l.Options.RingSize = true, 256<<10
		a, b := l.Pair(t)
		writing := st.Go(func() error { _, err := a.Write(make([]byte, l.Options.RingSize+100)); return err })
		st.Eventually(t, "a stall", func() bool { return st.Ours(a).Stats().Stalls > 0 })
		_, err := io.ReadFull(b, make([]byte, l.Options.RingSize*2/5))
		st.Must(t, errors.Join(err, writing.Wait(t)))
	})
}

// Each move shows on both ends, in the counters and in the log.
func TestStreamMovesAreShown(t *testing.T) {
	onRingLinks(t, func(t *testing.T, l st.Link) {
		link, log := linkNamed(t, l.Name), startLog(t)
		before := transport.ProcessStats()
		a, b := l.Pair(t)
		st.Works(t, a, b)
		_, err := a.Write(st.Bytes(1, socketful))
		st.Must(t, err)
		for _, c := range []st.Conn{a, b} {
			wantMove(t, c, st.TCP, l.Name, transport.ReasonGreeted)
			wantMove(t, c, l.Name, st.TCP, transport.ReasonStopped)
			st.WantText(t, st.Ours(c).Moves()[1].Err, "stopped reading")
		}
		_, err = st.ReadPattern(b, 1, socketful)
		st.Must(t, err)

		echoing := st.Go(func() error { _, err := io.Copy(b, b); return err })
		awaitLink(t, a, l.Name)
		for _, c := range []st.Conn{a, b} {
			wantMove(t, c, st.TCP, l.Name, transport.ReasonBusy)
			if s := st.Ours(c).Stats(); s.Moves < 3 || s.LastMove != transport.ReasonBusy {
				t.Errorf("the connection's counters are %+v", s)
			}
		}
		st.Must(t, errors.Join(a.CloseWrite(), echoing.Wait(t)))

		after := transport.ProcessStats()
		moves := append(st.Ours(a).Moves(), st.Ours(b).Moves()...)
		count := func(why transport.Reason) uint64 {
			return uint64(len(slices.DeleteFunc(slices.Clone(moves), func(m transport.Move) bool { return m.Reason != why })))
		}
		st.Equal(t, "the departures", after[link].Departures[transport.ReasonStopped]-before[link].Departures[transport.ReasonStopped], count(transport.ReasonStopped))
		st.Equal(t, "the arrivals", after[link].Arrivals[transport.ReasonBusy]-before[link].Arrivals[transport.ReasonBusy], count(transport.ReasonBusy))
		var written uint64
		for link := range after {
			written += after[link].BytesWritten - before[link].BytesWritten
		}
		st.Equal(t, "the bytes of all links", written, st.Ours(a).Stats().BytesWritten+st.Ours(b).Stats().BytesWritten)
		for _, c := range []st.Conn{a, b} {
			log.want(t, fmt.Sprintf(`level=INFO msg="ringlane: connection moved" from=%s to=tcp reason=stopped local=%v`, l.Name, c.LocalAddr()))
		}
	})
}

// Short connections stop getting lanes. One that stays gets its own when it is busy, or just old.
func TestStreamShortConnections(t *testing.T) {
	st.CheckLeaks(t)
	p := shmLink.StartPeer(t)
	putOff := func() (c net.Conn) {
		st.Eventually(t, "a dial to be put off", func() bool {
			var err error
			c, err = shmLink.Dialer().Dial("tcp", p.Address)
			st.Must(t, err)
			if st.LinkOf(c) == st.TCP {
				return true
			}
			st.Must(t, c.Close())
			return false
		})
		wantReason(t, st.Ours(st.Keep(t, c)).Fallback(), st.SHM, transport.ReasonShort, "busy")
		askEcho(t, c)
		return c
	}
	busy, idle := putOff(), putOff()
	awaitLink(t, busy, st.SHM)
	st.Eventually(t, "the idle connection's lane", func() bool { return st.LinkOf(idle) == st.SHM })
	st.Pass(t, idle, idle, 1000)
}

// lastWriter dials, writes, and exits, with or without Close.
var lastWriter = proctest.Register("stream-last-writer", func(args []string) error {
	c, err := transport.Dial("tcp", args[0])
	if err != nil {
		return err
	}
	size, _ := strconv.Atoi(args[1])
	fmt.Println("connected")
	if _, err := c.Write(st.Bytes(1, size)); err != nil || args[2] != "close" {
		return err
	}
	return c.Close()
})

// No byte of ours may destroy those of a client that has written and gone, before or during Accept.
func TestStreamWriteAndGo(t *testing.T) {
	st.CheckLeaks(t)
	ln := listenOn(t, new(transport.ListenConfig), "tcp", "127.0.0.1:0")
	for round := range st.Scale(16, 4, 400) {
		size, ending, early := []int{100, 1 << 20}[round%2], []string{"close", "exit"}[round/2%2], round/4%4
		p := proctest.Start(t, lastWriter.Cmd(ln.Addr().String(), strconv.Itoa(size), ending))
		switch early {
		case 0:
			p.Success()
		case 1:
			p.Expect("connected")
		case 2:
			time.Sleep(time.Duration(round) * 100 * time.Microsecond)
		}
		c, err := ln.Accept()
		st.Must(t, err)
		if _, err = st.ReadPattern(c, 1, size); err == nil {
			if err = st.ReadError(c); err == io.EOF {
				err = nil
			}
		}
		// A process that exits just as it is greeted may be reset, but never cut short with an EOF.
		if err != nil && (ending == "close" || early == 0 || !errors.Is(err, syscall.ECONNRESET)) {
			t.Fatalf("round %d, %d bytes and %s: %v", round, size, ending, err)
		}
		st.Must(t, c.Close())
		p.Success()
	}
}

// With room for few lanes, whichever connections are busy have them.
func TestStreamBusyConnectionsGetTheLanes(t *testing.T) {
	m, l := startModel(t), modelLink
	const limit, busy = 8 << 20, 20
	m.SetLockedLimit(limit)
	l.Options.LockedMemory = limit / 4 * 3 // the default of a process that has this limit
	p := l.StartPeer(t)
	conns := make([]net.Conn, st.Scale(150, 150, 10_000))
	for i := range conns {
		c, err := l.Dialer().Dial("tcp", p.Address)
		st.Must(t, err)
		conns[i] = st.Keep(t, c)
		askEcho(t, c)
	}
	for _, set := range [][]net.Conn{conns[len(conns)-busy:], conns[len(conns)/2:][:busy], conns[:busy]} {
		start := time.Now()
		whileBusy(t, set, func() bool {
			return !slices.ContainsFunc(set, func(c net.Conn) bool { return !isOn(c, transport.LinkRDMA) })
		})
		t.Logf("%d busy connections of %d were on rdma after %v", busy, len(conns), time.Since(start))
	}
	if evicted := transport.ProcessStats()[transport.LinkRDMA].Departures[transport.ReasonEvicted]; evicted < busy {
		t.Errorf("only %d lanes were evicted", evicted)
	}
	for _, c := range conns {
		st.Must(t, roundTrip(c, make([]byte, 64)))
	}
}

// isOn goes by the last move, so it never waits.
func isOn(c net.Conn, link transport.Link) bool {
	moves := st.Ours(c).Moves()
	return len(moves) > 0 && moves[len(moves)-1].To == link
}

// askEcho is [st.Ask] for a connection that may be changing its link.
func askEcho(t *testing.T, c net.Conn) {
	t.Helper()
	_, err := fmt.Fprintln(c, `{"Script":"echo"}`)
	for b := make([]byte, 1000); err == nil && !slices.Contains(b, '\n'); {
		_, err = c.Read(b)
	}
	st.Must(t, err)
}

// whileBusy keeps connections to an echoing peer busy until a condition holds.
func whileBusy(t *testing.T, conns []net.Conn, holds func() bool) {
	t.Helper()
	done := make(chan struct{})
	var calls []st.Call
	for _, c := range conns {
		calls = append(calls, st.Go(func() (err error) {
			for buffer := make([]byte, 64); err == nil; time.Sleep(time.Millisecond) {
				select {
				case <-done:
					return nil
				default:
					err = roundTrip(c, buffer)
				}
			}
			return err
		}))
	}
	func() {
		defer close(done)
		st.Eventually(t, "the busy connections to have lanes", holds)
	}()
	for _, call := range calls {
		st.Must(t, call.Wait(t))
	}
}

// A card that is slow to set lanes up delays no dial, and the busy connections pass the others.
func TestStreamSlowFirmware(t *testing.T) {
	m := startModel(t)
	l := modelLink
	l.Options.HandshakeTimeout = 500 * time.Millisecond // the default
	p := l.StartPeer(t)
	m.SetCommandDelay(500 * time.Microsecond)
	conns, calls := make([]net.Conn, 500), make([]st.Call, 500)
	start := time.Now()
	for i := range conns {
		calls[i] = st.Go(func() (err error) {
			conns[i], err = l.Dialer().Dial("tcp", p.Address)
			return err
		})
	}
	for i, call := range calls {
		st.Must(t, call.Wait(t))
		st.Keep(t, conns[i])
	}
	t.Logf("the dials took %v", time.Since(start))
	busy := conns[len(conns)-10:]
	for _, c := range busy {
		askEcho(t, c)
	}
	whileBusy(t, busy, func() bool {
		return !slices.ContainsFunc(busy, func(c net.Conn) bool { return !isOn(c, transport.LinkRDMA) })
	})
	m.SetCommandDelay(0)
}

// Connections spread over the cards of a fabric, and move to another when theirs goes.
func TestStreamTwoCards(t *testing.T) {
	st.CheckLeaks(t)
	m, l := model.StartWith(t, model.Machine{Cards: []model.Card{{}, {}}}), modelLink
	t.Cleanup(func() {
		st.Eventually(t, "the devices to be idle", func() bool { return m.Counters().Live == model.Live{} })
	})
	l.Options.Fabric = []string{m.Card(0).Name() + ", " + m.Card(1).Addr().String() + "/24"}
	p := l.Serve(t)
	byDevice := map[string][]net.Conn{}
	for range 6 {
		c := p.Open(t, st.Echo)
		route := st.Ours(c).Route()
		if byDevice[route.Device] = append(byDevice[route.Device], c); route.Port != 1 || route.RingSize == 0 || !route.Remote.IsValid() {
			t.Errorf("the route is %+v", route)
		}
	}
	st.Equal(t, "the connections on the first card", len(byDevice[m.Card(0).Name()]), 3)
	st.Equal(t, "the connections on the second", len(byDevice[m.Card(1).Name()]), 3)

	m.Card(1).Unplug()
	for _, c := range byDevice[m.Card(1).Name()] {
		st.Pass(t, c, c, 300_000)
		awaitLink(t, c, st.RDMA)
		st.Equal(t, "the card", st.Ours(c).Route().Device, m.Card(0).Name())
	}
}

// A wrong Fabric or Dir costs only the link, and says so.
func TestStreamWrongFabricOrDir(t *testing.T) {
	startModel(t)
	wrong := modelLink
	wrong.Options.Fabric = []string{"net7"}
	ln := listenOn(t, wrong.ListenConfig(), "tcp", "127.0.0.1:0")
	wantReason(t, ln.Fallback(), st.RDMA, transport.ReasonUnsupported, "net7", "RINGLANE_FABRIC", model.DeviceName)
	c := dialOn(t, wrong.Dialer(), modelLink.Serve(t).Address, st.TCP)
	wantReason(t, c.Fallback(), st.RDMA, transport.ReasonUnsupported, "net7", "RINGLANE_FABRIC")
	askEcho(t, c)
	st.Pass(t, c, c, 100_000)

	for _, dir := range []string{t.TempDir() + "/missing", "/proc"} {
		wrong = shmLink
		wrong.Options.Dir = dir
		ln = listenOn(t, wrong.ListenConfig(), "tcp", "127.0.0.1:0")
		st.WantText(t, ln.Fallback(), dir, "Options.Dir")
		st.Works(t, wrong.Dial(t, ln.Addr().String()), wrong.Accept(t, ln))
	}
}
