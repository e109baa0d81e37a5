package transfer

import (
	"cmp"
	"context"
	"io"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	st "github.com/ringlane/ringlane/internal/testing/streamtest"
	"github.com/ringlane/ringlane/transport"
)

func TestArguments(t *testing.T) {
	st.CheckLeaks(t)
	e := setting{}.engine(t)
	errorOf := func(_ *Region, err error) error { return err }
	_, badWait := NewEngine(&Config{Wait: 9})
	_, noConn := e.Open(t.Context(), nil)
	for _, err := range []error{
		badWait, noConn, errorOf(e.Alloc(0, 0)), errorOf(e.Alloc(-1, 0)), errorOf(e.Alloc(int(MaxRegionSize)+1, 0)),
		errorOf(e.Alloc(1, 0x40)), errorOf(e.Register(nil, RemoteRead)),
	} {
		st.WantAny(t, err, syscall.EINVAL)
	}
	st.WantAny(t, errorOf(e.Alloc(int(MaxRegionSize), RemoteRead)), syscall.ENOMEM)
	st.Must(t, e.Close())
	st.WantAny(t, e.Close(), net.ErrClosed)
}

func TestForeignPeer(t *testing.T) {
	st.CheckLeaks(t)
	s := setting{Link: shm}
	e := s.engine(t)
	say := func(text string) func(net.Conn) { return func(c net.Conn) { _, _ = io.WriteString(c, text) } }
	for want, peer := range map[string]func(net.Conn){
		"in place of a hello":     say("HTTP/1.1 400 Bad Request\r\n"),
		"upgrade the older one":   say(magic + "\x02\x00\x10\x00"),
		"echoed our hello":        func(c net.Conn) { _, _ = io.CopyN(c, c, helloSize) },
		"closed before its hello": func(c net.Conn) { _ = c.(st.Conn).CloseWrite() },
	} {
		x, y := s.Pair(t)
		go peer(y)
		_, err := e.Open(t.Context(), x)
		st.WantText(t, err, want)
		st.WantAny(t, x.Close(), net.ErrClosed)
	}
	x, _ := s.Pair(t)
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
	defer cancel()
	_, err := e.Open(ctx, x)
	st.WantAny(t, err, context.DeadlineExceeded)
}

func TestOverPipe(t *testing.T) {
	st.CheckLeaks(t)
	x, y := net.Pipe()
	a, b := openBoth(t, setting{}.engine(t), setting{}.engine(t), x, y)
	works(t, a, b)
	works(t, b, a)
}

func TestView(t *testing.T) {
	st.CheckLeaks(t)
	a, b := setting{Link: shm}.pair(t)
	remote := alloc(t, b, 1, 5000, readWrite)
	view, err := a.View(t.Context(), remote.Handle())
	st.Must(t, err)
	view.Bytes()[0], remote.Bytes()[4999] = 1, 2
	want := slices.Clone(remote.Bytes())
	st.Equal(t, "both stores", [2]byte{want[0], view.Bytes()[4999]}, [2]byte{1, 2})
	st.Equal(t, "stale at first", view.Stale(), false)

	st.Must(t, remote.Close())
	st.Equal(t, "stale after the region's Close", view.Stale(), true)
	_, err = a.View(t.Context(), remote.Handle())
	st.WantAny(t, err, ErrStaleHandle)
	st.Must(t, a.Close())
	same(t, "the view after Close", view.Bytes(), want)
	st.Must(t, view.Close())
	st.WantAny(t, view.Close(), os.ErrClosed)
}

// sharedFiles returns the inodes of the region files that this process maps.
func sharedFiles(t *testing.T) map[string]int {
	maps, err := os.ReadFile("/proc/self/maps")
	st.Must(t, err)
	inodes := map[string]int{}
	for line := range strings.Lines(string(maps)) {
		if strings.Contains(line, "ringlane-region") {
			inodes[strings.Fields(line)[4]]++
		}
	}
	return inodes
}

func TestReadersShareOneCopy(t *testing.T) {
	st.CheckLeaks(t)
	s := setting{Link: shm}
	owner, reader := s.engine(t), s.engine(t)
	value, err := owner.Alloc(1<<20, RemoteRead)
	st.Must(t, err)
	for range 16 {
		p, _ := s.join(t, reader, owner)
		st.Must(t, p.Read(t.Context(), alloc(t, p, 1, 1<<20, 0), value.Handle(), whole(value)))
		s.checkPath(t, p)
	}
	for _, mappings := range sharedFiles(t) {
		st.Equal(t, "mappings of the value", mappings, 17)
	}
	st.Must(t, value.Close())
	st.Eventually(t, "the readers to unmap it", func() bool { return len(sharedFiles(t)) == 0 })
}

func TestOutOfDescriptors(t *testing.T) {
	st.CheckLeaks(t)
	a, b := setting{Link: shm}.pair(t)
	local, before := alloc(t, a, 1, 1000, 0), alloc(t, b, 2, 1000, RemoteRead)
	var usual syscall.Rlimit
	st.Must(t, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &usual))
	st.Must(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 3, Max: usual.Max}))
	defer syscall.Setrlimit(syscall.RLIMIT_NOFILE, &usual) //nolint:errcheck // it was the limit before
	for _, remote := range []*Region{before, alloc(t, b, 3, 1000, RemoteRead)} {
		st.Must(t, a.Read(t.Context(), local, remote.Handle(), whole(local)))
		same(t, "what was read", local.Bytes(), remote.Bytes())
		st.WantText(t, a.Fallback(), "ulimit -n")
	}
	st.Equal(t, "bytes streamed", a.Stats().Streamed, 2000)
}

// The peer receives no notices at first, so batches pile up.
func TestBatchesInFlight(t *testing.T) {
	st.CheckLeaks(t)
	a, b := setting{Link: st.Loopback(st.TCP)}.pair(t)
	ctx := t.Context()
	local, remote := alloc(t, a, 1, 100, 0), alloc(t, b, 2, 100, readWrite)
	batches := make([]Batch, noticeBacklog+MaxBatches+1)
	start := func(i int) error {
		batches[i].Local, batches[i].Remote, batches[i].Ranges, batches[i].Notice = local, remote.Handle(), []Range{whole(local)}, []byte{1}
		return a.StartWrite(ctx, &batches[i])
	}
	for i := range noticeBacklog + MaxBatches {
		if st.Must(t, start(i)); i < noticeBacklog {
			st.Must(t, batches[i].Wait(ctx))
		}
	}
	st.WantAny(t, start(len(batches)-1), ErrBusy)
	st.WantAny(t, start(noticeBacklog), syscall.EINVAL)
	st.Must(t, a.Read(ctx, alloc(t, a, 1, 100, 0), remote.Handle(), whole(local)))
	for i := range noticeBacklog + MaxBatches {
		_, err := b.Receive(ctx)
		st.Must(t, cmp.Or(err, batches[i].Wait(ctx)))
	}
}

func TestSocketPath(t *testing.T) {
	st.CheckLeaks(t)
	s, path := setting{Link: shm}, filepath.Join(t.TempDir(), "socket")
	l, err := transport.Listen("shm", path)
	st.Must(t, err)
	defer l.Close()
	var x net.Conn
	dialing := st.Go(func() (err error) {
		x, err = transport.Dial("shm", path)
		return err
	})
	y, err := l.Accept()
	st.Must(t, cmp.Or(err, dialing.Wait(t)))
	a, b := openBoth(t, s.engine(t), s.engine(t), x, y)
	for _, ends := range [][2]*Peer{{a, b}, {b, a}} {
		s.awaitPath(t, ends[0])
		works(t, ends[0], ends[1])
		s.checkPath(t, ends[0])
	}
}

// After a run of short connections, the next one starts on tcp and moves when it is busy.
func TestFastPathComesLater(t *testing.T) {
	st.CheckLeaks(t)
	s, l := setting{Link: shm}, shm.Listen(t)
	var x, y net.Conn
	st.Eventually(t, "a connection to stay on tcp", func() bool {
		var err error
		accepting := st.Go(func() (err error) {
			y, err = l.Accept()
			return err
		})
		x, err = shm.Dialer().Dial("tcp", l.Addr().String())
		st.Must(t, cmp.Or(err, accepting.Wait(t)))
		if st.LinkOf(x) == st.TCP {
			return true
		}
		st.Must(t, cmp.Or(x.Close(), y.Close()))
		return false
	})
	a, b := openBoth(t, s.engine(t), s.engine(t), x, y)
	m := newMirror(t, a, alloc(t, b, 2, 10_000, readWrite).Handle(), 2)
	st.Eventually(t, "a mapped transfer", func() bool {
		st.Must(t, m.rounds(t.Context(), 1))
		return a.Stats().Mapped > 0
	})
}
