//go:build linux

package legacy

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"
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
	"github.com/ringlane/ringlane/transport/internal/link/shm"
	"github.com/ringlane/ringlane/transport/internal/reason"
)

func TestBadHellos(t *testing.T) {
	leaktest.Check(t)
	s := newServer(t)
	size := testGeometry.FileSize()
	good := testFile(t, size).Fd()
	memfd := func(seals int) int {
		fd := must(unix.MemfdCreate("test", unix.MFD_ALLOW_SEALING))
		t.Cleanup(func() { _ = unix.Close(fd) })
		check(t, unix.Ftruncate(fd, int64(size)))
		must(unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, seals))
		return fd
	}
	edit := func(change func(*shmHello)) []byte {
		h := s.hello()
		change(&h)
		return h.encode()
	}
	honest := s.hello().encode()
	for name, c := range map[string]struct {
		bytes []byte
		fds   []int
		want  shmVerdict
	}{
		"garbled":         {[]byte("GET / HTTP/1.1\r\n\r\n"), []int{good}, shmMalformed},
		"truncated":       {honest[:20], []int{good}, shmMalformed},
		"other version":   {append([]byte(shmHelloMagic+"\x02\x00"), honest[6:]...), []int{good}, shmOtherVersion},
		"no file":         {honest, nil, shmMalformed},
		"two files":       {honest, []int{good, good}, shmMalformed},
		"many files":      {honest, []int{good, good, good, good, good, good}, shmMalformed},
		"a socket":        {honest, []int{s.fd}, shmMalformed},
		"shrinkable":      {honest, []int{memfd(unix.F_SEAL_GROW | unix.F_SEAL_SEAL)}, shmMalformed},
		"read-only":       {honest, []int{memfd(unix.F_SEAL_GROW | unix.F_SEAL_SHRINK | unix.F_SEAL_WRITE | unix.F_SEAL_SEAL)}, shmResources},
		"short file":      {honest, []int{testFile(t, size-shm.MinRing).Fd()}, shmMalformed},
		"odd ring":        {edit(func(h *shmHello) { h.Ring++ }), []int{good}, shmMalformed},
		"huge ring":       {edit(func(h *shmHello) { h.Ring = 1 << 30 }), []int{good}, shmMalformed},
		"huge slots":      {edit(func(h *shmHello) { h.Slot = 1 << 20 }), []int{good}, shmMalformed},
		"foreign source":  {edit(func(h *shmHello) { h.from = netip.MustParseAddr("198.51.100.7") }), []int{good}, shmBadAddress},
		"another address": {edit(func(h *shmHello) { h.to = netip.AddrPortFrom(loopback.Next(), h.to.Port()) }), []int{good}, shmBadAddress},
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
	b[11], b[shmHelloSize-1] = 0xff, 0xff
	s.connect(t, b, testFile(t, testGeometry.FileSize()).Fd())
	select {
	case c := <-s.accepted:
		shm.Discard(c.Lane)
	case <-time.After(patience):
		t.Fatal("not accepted")
	}
}

func TestAbandonedDialIsNotAccepted(t *testing.T) {
	leaktest.Check(t)
	s := newServer(t)
	f := testFile(t, testGeometry.FileSize())
	must(unix.Pwrite(f.Fd(), binary.NativeEndian.AppendUint32(nil, claimAbandoned), 0))
	_, _ = io.ReadAll(s.connect(t, s.hello().encode(), f.Fd()))
	s.serves(t) // and finds its own connection first in the queue
}

// impostor holds a rendezvous name and answers each client as it likes.
func impostor(t *testing.T, name string, answer func(hello []byte) []byte) {
	l := must(net.Listen("unix", name))
	var serving sync.WaitGroup
	t.Cleanup(func() { _ = l.Close(); serving.Wait() })
	serving.Go(func() {
		for c, err := l.Accept(); err == nil; c, err = l.Accept() {
			b := make([]byte, shmHelloSize)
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
		"empty promise": {func([]byte) []byte { return shmAccepted.encode() }, reason.Peer, "did not accept"},
		"other version": {func([]byte) []byte { return []byte(shmAnswerMagic + "\x02\x00\x02\x00--------") }, reason.Version, "version 2 and this program 1 (upgrade"},
		"silence":       {func([]byte) []byte { return nil }, reason.Timeout, "did not answer"},
	} {
		s := plainServer(t)
		impostor(t, s.name, c.answer)
		limit := patience
		if c.kind == reason.Timeout {
			limit = 50 * time.Millisecond
		}
		ctx, cancel := context.WithTimeout(t.Context(), limit)
		_, err := s.dial(ctx)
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
	total := 0
	for range 2 { // one connection looks for the name, and one dials it
		c, err := l.Accept()
		if err != nil {
			return err
		}
		b, _ := io.ReadAll(c)
		total += len(b)
	}
	fmt.Println("got", total, "bytes")
	return nil
})

func TestAnotherUsersRendezvousGetsNothing(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("needs a second user; run as root")
	}
	leaktest.Check(t)
	s := plainServer(t)
	p := proctest.Start(t, squatter.Cmd(s.name).AsNobody())
	p.Expect("holding")
	if _, err := s.dial(t.Context()); reason.KindOf(err) != reason.Untrusted {
		t.Errorf("Dial: %v", err)
	}
	p.Expect("got 0 bytes")
}

func FuzzSHMHello(f *testing.F) {
	f.Add(shmHello{Geometry: testGeometry, from: loopback, to: netip.MustParseAddrPort("[::1]:80")}.encode())
	f.Add(shmBacklog.encode())
	f.Fuzz(func(t *testing.T, b []byte) {
		if shmRefusal(b) == nil {
			t.Error("an answer alone accepted a dial")
		}
		if h, v := parseSHMHello(b); v == shmAccepted {
			if again, _ := parseSHMHello(h.encode()); again != h || h.Ring > shm.MaxRing || 5*h.Slot > os.Getpagesize() {
				t.Errorf("accepted %+v", h)
			}
		}
	})
}
