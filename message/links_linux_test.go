package message

import (
	"cmp"
	"crypto/tls"
	"net/http"
	"net/http/httptest"
	"os"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/ringlane/ringlane/internal/handover"
	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/model"
	st "github.com/ringlane/ringlane/internal/testing/streamtest"
	"github.com/ringlane/ringlane/message/internal/pool"
	"github.com/ringlane/ringlane/transport"
	"github.com/ringlane/ringlane/verbs"
)

// tlsConfigs borrows the certificate of package httptest.
func tlsConfigs() (server, client *tls.Config) {
	s := httptest.NewTLSServer(nil)
	defer s.Close()
	client = s.Client().Transport.(*http.Transport).TLSClientConfig
	client.ServerName = "example.com"
	return s.TLS, client
}

var shm = st.Loopback(st.SHM)

func mappedBuffers(t *testing.T) int {
	maps, err := os.ReadFile("/proc/self/maps")
	st.Must(t, err)
	return strings.Count(string(maps), "ringlane-message")
}

func TestSharedBufferIsNotCopied(t *testing.T) {
	st.CheckLeaks(t)
	a, b := pair(t, shm, Config{})
	for i := range byte(20) {
		d, err := a.Reserve(large + int(i))
		st.Must(t, err)
		sent, _ := d.Bytes()
		st.Must(t, d.Send(len(sent)))
		m, err := b.Receive()
		st.Must(t, err)
		got, _ := m.Bytes()
		got[large-1] = i + 1
		st.Equal(t, "the byte that the receiver stored", sent[large-1], i+1)
		st.Must(t, m.Release())
	}
	st.Equal(t, "mappings at both ends", mappedBuffers(t), 2)
	st.Equal(t, "bytes through the ring", a.NetConn().(*transport.Conn).Stats().BytesWritten, helloSize+20*(plainHeader+sharedBody))
}

func TestSenderWaitsForBuffer(t *testing.T) {
	st.CheckLeaks(t)
	l := shm.Waiting(transport.WaitSleep)
	a, b := pair(t, l, Config{})
	for i := range pool.Slots {
		st.Must(t, a.Send(st.Bytes(i, large)))
	}
	m, err := b.Receive()
	st.Must(t, err)
	sending := st.Go(func() error { return a.Send(st.Bytes(pool.Slots, large)) })
	sending.Blocks(t)
	st.Must(t, cmp.Or(m.Release(), sending.Wait(t)))
	for i := range pool.Slots {
		st.Must(t, expect(b, st.Bytes(i+1, large)))
	}
}

// The receiver sleeps as a writer, and so drains its socket of wake-ups, while descriptors lie there.
func TestDescriptorsSurviveWakeUps(t *testing.T) {
	st.CheckLeaks(t)
	l := shm.Waiting(transport.WaitSleep)
	l.Options.RingSize = transport.MinRingSize
	a, b := pair(t, l, Config{})
	st.Must(t, cmp.Or(a.Send(st.Bytes(1, large)), a.Send(st.Bytes(2, large))))
	sending := st.Go(func() error { return flood(b, 10_000) })
	for b.NetConn().(*transport.Conn).Stats().Sleeps < 100 {
		st.Must(t, expect(a, make([]byte, 10_000)))
		time.Sleep(10 * time.Microsecond)
	}
	st.Must(t, cmp.Or(expect(b, st.Bytes(1, large)), expect(b, st.Bytes(2, large)), b.Close()))
	_ = sending.Wait(t)
}

func TestIdleBuffersAreDropped(t *testing.T) {
	st.CheckLeaks(t)
	defer func(usual time.Duration) { pool.IdleAfter = usual }(pool.IdleAfter)
	pool.IdleAfter = time.Millisecond
	a, b := pair(t, shm, Config{})
	defer a.Close()
	defer b.Close()
	for i := range 40 { // some of these race with the sweeps
		st.Must(t, a.Send(st.Bytes(i, large)))
		time.Sleep(time.Duration(i%4) * time.Millisecond)
		st.Must(t, expect(b, st.Bytes(i, large)))
		time.Sleep(time.Duration(i) * 100 * time.Microsecond)
	}
	st.Eventually(t, "both ends unmap", func() bool { return mappedBuffers(t) == 0 })
	pass(t, a, b, large)
}

func TestDroppedConnIsClosed(t *testing.T) {
	st.CheckLeaks(t)
	x, y := shm.Pair(t)
	sending := st.Go(func() error {
		dropped, err := Open(t.Context(), x, Config{})
		if err != nil {
			return err
		}
		return dropped.Send(st.Bytes(large, large))
	})
	c, err := Open(t.Context(), y, Config{})
	st.Must(t, cmp.Or(err, sending.Wait(t)))
	defer c.Close()
	st.Must(t, expect(c, st.Bytes(large, large)))
	st.Eventually(t, "the end of the stream", func() bool {
		runtime.GC()
		return c.SetReadDeadline(soon()) == nil && !os.IsTimeout(receiveError(c))
	})
}

// memfd returns a memory file of which the first filled bytes exist.
func memfd(t *testing.T, size, filled, seals int) int {
	fd, err := unix.MemfdCreate("hostile", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	st.Must(t, err)
	t.Cleanup(func() { _ = unix.Close(fd) })
	st.Must(t, unix.Ftruncate(fd, int64(size)))
	_, err = unix.Write(fd, make([]byte, filled))
	st.Must(t, err)
	_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, seals)
	st.Must(t, err)
	return fd
}

func TestHostileDescriptors(t *testing.T) {
	const size, sealed = 1 << 20, unix.F_SEAL_SHRINK | unix.F_SEAL_GROW
	fresh := frame(kindShared, flagNew, 100, 0)
	file := func(size, filled, seals int) func(*testing.T) []int {
		return func(t *testing.T) []int { return []int{memfd(t, size, filled, seals)} }
	}
	good, none := file(size, size, sealed), func(*testing.T) []int { return nil }
	for name, c := range map[string]struct {
		files func(*testing.T) []int
		frame []byte
		want  string
	}{
		"none":         {none, fresh, "did not send"},
		"unknown slot": {none, frame(kindShared, 0, 100, 1), "missing or smaller"},
		"no such slot": {good, frame(kindShared, flagNew, 100, pool.Slots), "in buffer 4"},
		"overrun":      {good, frame(kindShared, flagNew, size, 0), "missing or smaller"},
		"over limit":   {good, frame(kindShared, flagNew, 1<<32-1, 0), "where this end accepts"},
		"short frame":  {good, frame(kindShared, flagNew, 100), "unexpected frame"},
		"remote":       {none, frame(kindRemote, 0, 100, 1, 2, 3), "unexpected frame"},
		"unsealed":     {file(size, size, 0), fresh, "sealed at its size"},
		"sparse":       {file(MaxSize, size, sealed), fresh, "has holes"},
		"unsealable":   {file(size, size, sealed|unix.F_SEAL_SEAL), fresh, "cannot be sealed"},
		"read-only":    {file(size, size, sealed|unix.F_SEAL_WRITE), fresh, "not writable"},
		"empty":        {file(0, 0, sealed), fresh, "impossible size"},
		"ragged":       {file(size+1, size+1, sealed), fresh, "impossible size"},
		"huge":         {file(2*MaxSize, 0, sealed), fresh, "impossible size"},
		"pipe": {func(t *testing.T) []int {
			r, w, err := os.Pipe()
			st.Must(t, err)
			return []int{int(st.Keep(t, r).Fd()), int(st.Keep(t, w).Fd())}
		}, fresh, "sealed at its size"},
		"flood": {func(t *testing.T) (fds []int) {
			for range 3 * handover.MaxFiles {
				fds = append(fds, good(t)...)
			}
			return fds
		}, fresh, "more descriptors"},
	} {
		t.Run(name, func(t *testing.T) {
			st.CheckLeaks(t)
			a, b := pair(t, shm, Config{})
			for _, fd := range c.files(t) {
				st.Must(t, a.out.files.SendFile(fd))
			}
			inject(t, a, c.frame)
			st.WantText(t, receiveError(b), c.want, "faulty or hostile")
			st.WantText(t, receiveError(b), c.want)
		})
	}

	t.Run("holes punched later", func(t *testing.T) {
		st.CheckLeaks(t)
		a, b := pair(t, shm, Config{})
		fd := good(t)[0]
		st.Must(t, a.out.files.SendFile(fd))
		inject(t, a, fresh)
		st.Must(t, expect(b, make([]byte, 100)))
		st.WantAny(t, unix.Fallocate(fd, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, 0, size), syscall.EPERM)
	})
}

func TestOutOfDescriptors(t *testing.T) {
	st.CheckLeaks(t)
	a, b := pair(t, shm, Config{})
	st.Must(t, b.Send(make([]byte, large)))
	var usual syscall.Rlimit
	st.Must(t, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &usual))
	st.Must(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 3, Max: usual.Max}))
	defer syscall.Setrlimit(syscall.RLIMIT_NOFILE, &usual) //nolint:errcheck // it was the limit before
	pass(t, a, b, large)
	st.Equal(t, "paths", a.Stats().Sent, Paths{Copied: 1})
	st.WantText(t, receiveError(a), "raise ulimit -n")
}

// A spy notes the regions that a sender exposes.
type spy struct {
	handover.Remote
	region handover.Region
}

func (s *spy) Expose(p []byte) (r handover.Region, n int, revoke func(), err error) {
	s.region, n, revoke, err = s.Remote.Expose(p)
	return s.region, n, revoke, err
}

func testKeys(t *testing.T, l st.Link) {
	t.Run("revoked", func(t *testing.T) {
		st.CheckLeaks(t)
		a, b := pair(t, l, Config{})
		spy := &spy{Remote: a.out.remote}
		a.out.remote = spy
		locked := func() uint64 { return a.NetConn().(*transport.Conn).Stats().LockedBytes }
		rings, p := locked(), st.Bytes(1, large)
		sending := st.Go(func() error { return a.Send(p) })
		_, err := b.NetConn().(*transport.Conn).Peek(plainHeader + remoteBody)
		st.Must(t, err)
		st.Equal(t, "locked while exposed", locked(), rings+large)
		st.Must(t, cmp.Or(expect(b, p), sending.Wait(t)))
		st.Equal(t, "locked afterwards", locked(), rings)

		stolen := make([]byte, 64)
		_, err = b.in.remote.Pull(stolen, spy.region)
		st.WantAny(t, err, syscall.ECONNRESET)
		st.Equal(t, "bytes read with the old key", [64]byte(stolen), [64]byte{})
	})
	t.Run("invented", func(t *testing.T) {
		st.CheckLeaks(t)
		a, b := pair(t, l, Config{})
		inject(t, a, frame(kindRemote, 0, MaxSize, 0xbad, 0, 0))
		st.WantAny(t, receiveError(b), syscall.ECONNRESET)
		st.Equal(t, "bytes allocated", cap(b.in.assembly.bytes), firstBuffer)
	})
}

func TestKeysOnModel(t *testing.T) {
	model.Start(t)
	testKeys(t, st.Loopback(st.RDMA))
}

func TestLabKeys(t *testing.T) {
	labtest.Need(t)
	testKeys(t, st.Lab())
}

func TestShortOfLockedMemory(t *testing.T) {
	st.CheckLeaks(t)
	m := model.Start(t)
	a, b := pair(t, st.Loopback(st.RDMA), Config{})
	rings := int(m.Counters().Live.LockedBytes)

	m.SetLockedLimit(rings + 700<<10)
	pass(t, a, b, 4<<20)
	st.Equal(t, "paths with little", a.Stats().Sent, Paths{Pulled: 1})

	m.SetLockedLimit(rings)
	pass(t, a, b, large)
	st.Equal(t, "paths with none", a.Stats().Sent, Paths{Pulled: 1, Copied: 1})

	m.SetLockedLimit(0)
	sending := st.Go(func() error { return a.Send(st.Bytes(1, large)) })
	_, err := b.NetConn().(*transport.Conn).Peek(plainHeader + remoteBody)
	st.Must(t, err)
	m.SetLockedLimit(rings)
	st.WantAny(t, receiveError(b), verbs.ErrLockedMemory)
	m.SetLockedLimit(0)
	st.Must(t, cmp.Or(expect(b, st.Bytes(1, large)), sending.Wait(t)))
}
