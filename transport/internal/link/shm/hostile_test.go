//go:build linux

package shm

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/testing/leaktest"
	"github.com/ringlane/ringlane/internal/testing/proctest"
	"github.com/ringlane/ringlane/transport/internal/reason"
)

func TestBadHellos(t *testing.T) {
	leaktest.Check(t)
	s := newServer(t)
	size := testGeometry.fileSize()
	good := testFile(t, size).Fd()
	memfd := func(seals int) int {
		fd := must(unix.MemfdCreate("test", unix.MFD_ALLOW_SEALING))
		t.Cleanup(func() { _ = unix.Close(fd) })
		check(t, unix.Ftruncate(fd, int64(size)))
		must(unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, seals))
		return fd
	}
	edit := func(change func(*hello)) []byte {
		h := s.hello()
		change(&h)
		return h.encode()
	}
	honest := s.hello().encode()
	for name, c := range map[string]struct {
		bytes []byte
		fds   []int
		want  verdict
	}{
		"garbled":         {[]byte("GET / HTTP/1.1\r\n\r\n"), []int{good}, refusedMalformed},
		"truncated":       {honest[:20], []int{good}, refusedMalformed},
		"other version":   {append([]byte(helloMagic+"\x02\x00"), honest[6:]...), []int{good}, refusedVersion},
		"no file":         {honest, nil, refusedMalformed},
		"two files":       {honest, []int{good, good}, refusedMalformed},
		"many files":      {honest, []int{good, good, good, good, good, good}, refusedMalformed},
		"a socket":        {honest, []int{s.fd}, refusedMalformed},
		"shrinkable":      {honest, []int{memfd(unix.F_SEAL_GROW | unix.F_SEAL_SEAL)}, refusedMalformed},
		"read-only":       {honest, []int{memfd(unix.F_SEAL_GROW | unix.F_SEAL_SHRINK | unix.F_SEAL_WRITE | unix.F_SEAL_SEAL)}, refusedResources},
		"short file":      {honest, []int{testFile(t, size-MinRing).Fd()}, refusedMalformed},
		"odd ring":        {edit(func(h *hello) { h.ring++ }), []int{good}, refusedMalformed},
		"huge ring":       {edit(func(h *hello) { h.ring = 1 << 30 }), []int{good}, refusedMalformed},
		"huge slots":      {edit(func(h *hello) { h.slot = 1 << 20 }), []int{good}, refusedMalformed},
		"foreign source":  {edit(func(h *hello) { h.from = netip.MustParseAddr("198.51.100.7") }), []int{good}, refusedAddress},
		"another address": {edit(func(h *hello) { h.to = netip.AddrPortFrom(loopback.Next(), h.to.Port()) }), []int{good}, refusedAddress},
	} {
		answer, _ := io.ReadAll(s.connect(t, c.bytes, c.fds...))
		if string(answer) != string(c.want.encode()) {
			t.Errorf("%s: answered %q, want verdict %d", name, answer, c.want)
		}
		s.serves(t)
	}
}

func TestUnknownFeaturesAreIgnored(t *testing.T) {
	leaktest.Check(t)
	s := newServer(t)
	b := s.hello().encode()
	b[11], b[helloSize-1] = 0xff, 0xff
	s.connect(t, b, testFile(t, testGeometry.fileSize()).Fd())
	select {
	case c := <-s.accepted:
		check(t, c.Close())
	case <-time.After(patience):
		t.Fatal("not accepted")
	}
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

func TestAbandonedDialIsNotAccepted(t *testing.T) {
	leaktest.Check(t)
	s := newServer(t)
	f := testFile(t, testGeometry.fileSize())
	mapFile(t, f).claim().Store(claimAbandoned)
	_, _ = io.ReadAll(s.connect(t, s.hello().encode(), f.Fd()))
	s.serves(t) // and finds its own connection first in the queue
}

// scribble connects by hand and returns the listener's end and the shared memory.
func scribble(t *testing.T, s *server) (*Conn, *segment, *net.UnixConn) {
	f := testFile(t, testGeometry.fileSize())
	c := s.connect(t, s.hello().encode(), f.Fd())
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
		wire.PutUint64(seg.sendRing(listener).Cursors[seg.slot/2:], cursor)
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

		rng := rand.New(rand.NewPCG(seed, 1))
		for range 200 {
			// Small values pass the first checks, and so reach the later ones.
			at := rng.IntN(headerSlots*2)*seg.slot/2 + 4*rng.IntN(3)
			word(seg.bytes[at:]).Add(rng.Uint32() >> (16 + rng.IntN(16)))
			_, _ = socket.Write([]byte{0})
		}
		check(t, unix.Madvise(seg.bytes[:seg.fileSize()], unix.MADV_REMOVE))
		check(t, socket.Close())
		calls.Wait()
	}
	s.serves(t)
}

// impostor holds a rendezvous name and answers each client as it likes.
func impostor(t *testing.T, name string, answer func(hello []byte) []byte) {
	l := must(net.Listen("unix", name))
	var serving sync.WaitGroup
	t.Cleanup(func() { _ = l.Close(); serving.Wait() })
	serving.Go(func() {
		for c, err := l.Accept(); err == nil; c, err = l.Accept() {
			b := make([]byte, helloSize)
			_, _ = io.ReadFull(c, b)
			_, _ = c.Write(answer(b))
			_, _ = io.Copy(io.Discard, c)
			_ = c.Close()
		}
	})
}

func TestListenersThatAreNotOurs(t *testing.T) {
	leaktest.Check(t)
	for name, c := range map[string]struct {
		answer func([]byte) []byte
		kind   reason.Kind
		text   string
	}{
		"echo":          {func(b []byte) []byte { return b }, reason.Peer, "no Ringlane answer"},
		"empty promise": {func([]byte) []byte { return accepted.encode() }, reason.Peer, "did not accept"},
		"other version": {func([]byte) []byte { return []byte(answerMagic + "\x02\x00\x02\x00--------") }, reason.Version, "version 2 and this program 1 (upgrade"},
		"silence":       {func([]byte) []byte { return nil }, reason.Timeout, "did not answer"},
	} {
		s := plainServer(t)
		impostor(t, s.name, c.answer)
		limit := patience
		if c.kind == reason.Timeout {
			limit = 50 * time.Millisecond
		}
		ctx, cancel := context.WithTimeout(t.Context(), limit)
		_, err := Dial(ctx, loopback, s.address, 1, Options{})
		if cancel(); err == nil || reason.KindOf(err) != c.kind || !strings.Contains(err.Error(), c.text) {
			t.Errorf("%s: %v", name, err)
		}
	}
}

var squatter = proctest.Register("squatter", func(args []string) error {
	l, err := net.Listen("unix", args[0])
	if err != nil {
		return err
	}
	fmt.Println("holding")
	c, err := l.Accept()
	if err != nil {
		return err
	}
	b, err := io.ReadAll(c)
	fmt.Println("got", len(b), "bytes")
	return err
})

func TestAnotherUsersRendezvousGetsNothing(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("needs a second user; run as root")
	}
	leaktest.Check(t)
	s := plainServer(t)
	p := proctest.Start(t, squatter.Cmd(s.name).AsNobody())
	p.Expect("holding")
	if _, err := Listen(s.fd, s.address, Options{}, s); reason.KindOf(err) != reason.Untrusted {
		t.Errorf("Listen: %v", err)
	}
	if _, err := s.dial(t); reason.KindOf(err) != reason.Untrusted {
		t.Errorf("Dial: %v", err)
	}
	p.Expect("got 0 bytes")
}

func FuzzHello(f *testing.F) {
	f.Add(hello{geometry: testGeometry, from: loopback, to: netip.MustParseAddrPort("[::1]:80")}.encode())
	f.Add(refusedBacklog.encode())
	f.Fuzz(func(t *testing.T, b []byte) {
		if refusal(b) == nil {
			t.Error("an answer alone accepted a dial")
		}
		if h, v := parseHello(b); v == accepted {
			if again, _ := parseHello(h.encode()); again != h || h.ring > MaxRing || headerSlots*h.slot > os.Getpagesize() {
				t.Errorf("accepted %+v", h)
			}
		}
	})
}
