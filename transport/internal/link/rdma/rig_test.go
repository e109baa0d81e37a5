//go:build linux

package rdma

import (
	"bytes"
	"context"
	"math/rand/v2"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ringlane/ringlane/internal/testing/leaktest"
	"github.com/ringlane/ringlane/internal/testing/model"
	"github.com/ringlane/ringlane/internal/testing/proctest"
	"github.com/ringlane/ringlane/transport/internal/link"
	"github.com/ringlane/ringlane/verbs"
)

const timeout = 30 * time.Second

var (
	loopback = netip.MustParseAddr("127.0.0.1")
	secret   = link.Secret{1, 2, 3}
)

func TestMain(m *testing.M) { proctest.Main(m) }

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(timeout); !holds(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("after %v it is still not so that %s", timeout, what)
		}
	}
}

func bounded(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), timeout)
	t.Cleanup(cancel)
	return ctx
}

// startModel starts a model with the cards given, or with an ordinary one.
func startModel(t *testing.T, cards ...model.Card) *model.Model {
	leaktest.Check(t)
	return model.StartWith(t, model.Machine{Cards: cards})
}

// A server is a rendezvous whose requests the test answers.
type server struct {
	*Rendezvous
	ip       netip.Addr
	requests chan link.Request

	// These apply to both ends of the next pair.
	from    netip.Addr
	ring    int
	options link.Options
}

func newServer(t testing.TB, ip netip.Addr) *server {
	s := &server{ip: ip, requests: make(chan link.Request, 2*maxRequests), ring: MinRing}
	s.Rendezvous = must(Listen(func(q link.Request) { s.requests <- q }))
	t.Cleanup(s.Close)
	// A pause of a busy test host must not count as a dead path.
	s.options.Fixed = true
	return s
}

func (s *server) address() netip.AddrPort { return netip.AddrPortFrom(s.ip, s.Port()) }

// dial makes a request, and has answer deal with each one that arrives meanwhile.
func (s *server) dial(ctx context.Context, answer func(link.Request)) (lane *link.Lane, err error) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		lane, err = Dial(ctx, s.from, s.address(), secret, link.Claim{ID: 7, Attempt: 2, Busy: true}, s.ring, s.options)
	}()
	for {
		select {
		case q := <-s.requests:
			answer(q)
		case <-done:
			return lane, err
		}
	}
}

// An end is a started lane.
type end struct {
	*link.Lane
	changes atomic.Int64
	free    func()
}

func start(t testing.TB, lane *link.Lane) *end {
	e := &end{Lane: lane, free: sync.OnceFunc(func() {
		lane.Stop(nil)
		lane.Free([2][]byte{})
	})}
	t.Cleanup(e.free)
	lane.Start(func() { e.changes.Add(1) })
	return e
}

func (e *end) driver() *driver { return e.Driver.(*driver) }

func (e *end) qpNumber() uint32 { return e.driver().qp.(*verbs.QP).Num() }

// state reads the driver's state without polling.
func (e *end) state(holds func(*driver) bool) func() bool {
	return func() bool {
		d := e.driver()
		d.mu.Lock()
		defer d.mu.Unlock()
		return holds(d)
	}
}

func (s *server) pair(t testing.TB) (dialer, listener *end) {
	t.Helper()
	return s.pairOf(t, s.ring)
}

func (s *server) pairOf(t testing.TB, listenersRing int) (dialer, listener *end) {
	t.Helper()
	ctx := bounded(t)
	lane, err := s.dial(ctx, func(q link.Request) {
		if lane, err := q.Accept(ctx, secret, listenersRing, s.options); err == nil {
			listener = start(t, lane)
		}
	})
	check(t, err)
	return start(t, lane), listener
}

// block waits as a stream does.
func (e *end) block(direction link.Direction, ready func() bool) {
	c := conditionFunc(func() bool {
		e.Poll()
		return ready() || e.Peer()&link.Broken != 0
	})
	for w := e.Waiter(c); !c() && !w.Wait(); {
		e.Sleep(direction, c)
	}
}

// write returns false if the lane breaks first.
func (e *end) write(p []byte) bool {
	for len(p) > 0 && e.Peer()&link.Broken == 0 {
		n, _ := e.Send.Write(p[:min(len(p), e.Chunk)])
		p = p[n:]
		if n > 0 {
			e.Sent()
		} else {
			e.block(link.Out, func() bool { return must(e.Send.Free(1)) > 0 })
		}
	}
	return len(p) == 0
}

// read returns n bytes, or fewer if the lane ends.
func (e *end) read(n int) []byte {
	p := make([]byte, n)
	for at := 0; at < n; {
		e.block(link.In, func() bool { return e.Peer() != 0 || e.Receive.Len() > 0 })
		got, _ := e.Receive.Read(p[at:])
		if got == 0 {
			return p[:at]
		}
		at += got
		e.Consumed()
	}
	return p
}

func carries(t testing.TB, from, to *end, text string) {
	t.Helper()
	from.write([]byte(text))
	if got := to.read(len(text)); string(got) != text {
		t.Fatalf("got %q, want %q (errors: %v, %v)", got, text, from.Err(), to.Err())
	}
}

// exchange sends total random bytes each way at once, in writes of all sizes.
func exchange(t testing.TB, a, b *end, total int) {
	t.Helper()
	var running sync.WaitGroup
	for i, ends := range [][2]*end{{a, b}, {b, a}} {
		source := rand.NewChaCha8([32]byte{byte(i)})
		want := make([]byte, total)
		must(source.Read(want))
		running.Go(func() {
			for p, rng := want, rand.New(source); len(p) > 0; {
				n := min(len(p), 1+rng.IntN(2<<rng.IntN(15)))
				ends[0].write(p[:n])
				p = p[n:]
			}
		})
		running.Go(func() {
			if got := ends[1].read(total); !bytes.Equal(got, want) {
				t.Errorf("direction %d: %d bytes came that differ from the %d sent (errors: %v, %v)", i, len(got), total, a.Err(), b.Err())
			}
		})
	}
	running.Wait()
}
