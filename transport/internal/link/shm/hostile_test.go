//go:build linux

package shm

import (
	"context"
	"crypto/rand"
	"errors"
	"io"
	mathrand "math/rand/v2"
	"net"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/testing/leaktest"
	"github.com/ringlane/ringlane/mmap"
	"github.com/ringlane/ringlane/transport/internal/link"
	"github.com/ringlane/ringlane/transport/internal/reason"
	"github.com/ringlane/ringlane/transport/internal/stream"
)

const patience = 30 * time.Second

var (
	testGeometry = Geometry{Ring: MinRing, Slot: 256}
	testSecret   = link.Secret{1, 2, 3}
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func testFile(t *testing.T) *mmap.File {
	f := must(mmap.NewFile("test", testGeometry.FileSize()))
	t.Cleanup(func() { _ = f.Close() })
	return f
}

func mapFile(t *testing.T, f *mmap.File) *segment {
	seg := must(mapSegment(f, testGeometry))
	t.Cleanup(func() { _ = seg.mapping.Close() })
	return seg
}

func testSegment(t *testing.T) *segment { return mapFile(t, testFile(t)) }

// A server is a rendezvous that grants every request with the right proof.
type server struct {
	name     string
	accepted chan *stream.Stream
}

func newServer(t *testing.T) *server {
	s := &server{name: "@ringlane-test/" + rand.Text(), accepted: make(chan *stream.Stream, 16)}
	serving := must(Serve(s.name, Requests(func(r link.Request) {
		if !r.Verify(testSecret) {
			r.Refuse(reason.New(reason.Untrusted, "wrong proof"))
		} else if l, err := r.Accept(context.Background(), testSecret, 0, link.Options{}); err == nil {
			accepted, _ := stream.NewBare(l, stream.Terms{}, nil)
			s.accepted <- accepted
		}
	})))
	t.Cleanup(func() { _ = serving.Close() })
	return s
}

func dial(ctx context.Context, name string, secret link.Secret) (*link.Lane, error) {
	return Dial(ctx, must(Connect(ctx, name)), secret, link.Claim{ID: 1, Attempt: 1}, testGeometry, link.Options{})
}

// serves checks that an honest client's byte gets through.
func (s *server) serves(t *testing.T) {
	t.Helper()
	client, _ := stream.NewBare(must(dial(t.Context(), s.name, testSecret)), stream.Terms{}, nil)
	defer client.Close()
	accepted := <-s.accepted
	defer accepted.Close()
	must(client.Write([]byte{7}))
	check(t, accepted.SetReadDeadline(time.Now().Add(patience)))
	var b [1]byte
	if _, err := io.ReadFull(accepted, b[:]); err != nil || b[0] != 7 {
		t.Fatalf("read %v, %v", b, err)
	}
}

// connect opens the rendezvous by hand, and sends any bytes and descriptors.
func (s *server) connect(t *testing.T, b []byte, fds ...int) *net.UnixConn {
	c := must(net.DialUnix("unix", nil, &net.UnixAddr{Name: s.name}))
	t.Cleanup(func() { _ = c.Close() })
	check(t, c.SetDeadline(time.Now().Add(patience)))
	if len(b) > 0 {
		_, _, err := c.WriteMsgUnix(b, unix.UnixRights(fds...), nil)
		check(t, err)
	}
	return c
}

func honestRequest() []byte {
	return encodeRequest(testGeometry, link.Claim{ID: 1, Attempt: 1}, testSecret)
}

// Each byte of a request is covered by its proof.
func TestAlteredRequestsAreRefused(t *testing.T) {
	leaktest.Check(t)
	s, f := newServer(t), testFile(t)
	for at := range HelloSize {
		request := honestRequest()
		request[at] ^= 1
		if answer, _ := io.ReadAll(s.connect(t, request, f.Fd())); len(answer) != answerSize || answer[4] == accepted {
			t.Errorf("a change at %d was answered with %q", at, answer)
		}
	}
	if _, err := dial(t.Context(), s.name, link.Secret{9}); reason.KindOf(err) != reason.Peer {
		t.Errorf("a dial with another secret gave %v", err)
	}
	s.serves(t)
}

func TestImpostorsGetNoLane(t *testing.T) {
	leaktest.Check(t)
	for name, answer := range map[string]func(request []byte) []byte{
		"echo":     func(b []byte) []byte { return b },
		"no proof": func([]byte) []byte { return encodeAnswer(accepted) },
		"the request's proof": func(b []byte) []byte {
			return append(encodeAnswer(accepted)[:16], b[HelloSize-link.ProofSize:]...)
		},
		"another request's answer": func([]byte) []byte {
			body := encodeAnswer(accepted)[:16]
			return append(body, testSecret.Prove(encodeRequest(testGeometry, link.Claim{ID: 1}, testSecret), body)...)
		},
	} {
		address := "@ringlane-test/" + rand.Text()
		impostor := must(Serve(address, func(c *Caller) { c.Dismiss(answer(c.Hello)) }))
		if _, err := dial(t.Context(), address, testSecret); !errors.Is(err, unix.ECONNREFUSED) {
			t.Errorf("%s: %v", name, err)
		}
		check(t, impostor.Close())
	}
}

func FuzzHandshake(f *testing.F) {
	f.Add(honestRequest())
	f.Add(encodeAnswer(accepted))
	f.Fuzz(func(t *testing.T, b []byte) {
		if checkAnswer(b, honestRequest(), testSecret) == nil {
			t.Error("an answer was accepted without the secret")
		}
		if g, c, ok := parseRequest(b); ok {
			again, claim, _ := parseRequest(encodeRequest(g, c, testSecret))
			if again != g || claim != c || g.Ring > MaxRing || headerSlots*g.Slot > os.Getpagesize() {
				t.Errorf("accepted %+v", g)
			}
		}
	})
}

func TestSilentClientsAreBounded(t *testing.T) {
	leaktest.Check(t)
	s := newServer(t)
	first := s.connect(t, nil)
	for range maxSilent {
		s.connect(t, nil)
	}
	s.serves(t)
	check(t, first.SetDeadline(time.Now().Add(helloTimeout/2)))
	if _, err := first.Read(make([]byte, 1)); err != io.EOF {
		t.Errorf("the oldest silent client got %v", err)
	}
}

// scribble connects by hand and returns the listener's end and the shared memory.
func scribble(t *testing.T, s *server) (*stream.Stream, *segment, *net.UnixConn) {
	f := testFile(t)
	c := s.connect(t, honestRequest(), f.Fd())
	victim := <-s.accepted
	t.Cleanup(func() { _ = victim.Close() })
	check(t, victim.SetReadDeadline(time.Now().Add(patience)))
	check(t, victim.SetWriteDeadline(time.Now().Add(patience)))
	return victim, mapFile(t, f), c
}

func TestImpossibleCursors(t *testing.T) {
	leaktest.Check(t)
	s := newServer(t)
	for _, cursor := range []uint64{MinRing + 1, 1 << 40, 1<<64 - 1} {
		victim, seg, _ := scribble(t, s)
		wire.PutUint64(seg.sendRing(dialer).Cursors, cursor)
		n, err := victim.Read(make([]byte, 1))
		if n != 0 || !errors.Is(err, unix.ECONNRESET) || !strings.Contains(err.Error(), "corrupted") {
			t.Errorf("tail %d: read %d, %v", cursor, n, err)
		}

		victim, seg, _ = scribble(t, s)
		wire.PutUint64(seg.sendRing(listener).Cursors[seg.Slot/2:], cursor)
		if _, err := victim.Write(make([]byte, 2*MinRing)); !errors.Is(err, unix.ECONNRESET) {
			t.Errorf("head %d: %v", cursor, err)
		}
	}
	s.serves(t)
}

func TestScribblingFailsOnlyItsOwnConnection(t *testing.T) {
	leaktest.Check(t)
	s := newServer(t)
	for seed := range uint64(40) {
		victim, seg, socket := scribble(t, s)
		var calls sync.WaitGroup
		until := func(call func() error) {
			calls.Go(func() {
				err := call()
				for err == nil {
					err = call()
				}
				if errors.Is(err, os.ErrDeadlineExceeded) {
					t.Errorf("seed %d: a call outlived the peer", seed)
				}
			})
		}
		until(func() error {
			p, err := victim.Peek(100)
			_, _ = victim.Discard(len(p))
			return err
		})
		until(func() error { _, err := victim.Write(make([]byte, 5000)); return err })

		rng := mathrand.New(mathrand.NewPCG(seed, 1))
		for range 200 {
			// Small values pass the first checks, and so reach the later ones.
			at := rng.IntN(headerSlots*2)*seg.Slot/2 + 4*rng.IntN(8)
			word(seg.bytes[at:]).Add(rng.Uint32() >> (16 + rng.IntN(16)))
			_, _ = socket.Write([]byte{0})
		}
		check(t, unix.Madvise(seg.bytes[:seg.FileSize()], unix.MADV_REMOVE))
		check(t, socket.Close())
		calls.Wait()
	}
	s.serves(t)
}
