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

	"github.com/ringlane/ringlane/internal/testing/leaktest"
	"github.com/ringlane/ringlane/internal/testing/model"
	st "github.com/ringlane/ringlane/internal/testing/streamtest"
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
	a, b := warmPair(t, shm)
	written := func() uint64 { return st.Ours(a.NetConn()).Stats().BytesWritten }
	before := written()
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
	st.Equal(t, "bytes through the stream", written()-before, 20*(plainHeader+pooledBody))
}

func TestSmallMessagesCostNoSideChannel(t *testing.T) {
	a, b := pair(t, shm, Config{})
	before, err := leaktest.Take()
	st.Must(t, err)
	for range 3 * firstCopies {
		pass(t, a, b, a.MaxInPlace())
	}
	st.Must(t, before.Settle(leaktest.Patience))
}

// A receiver that never calls Release gets a pool too.
func TestPoolWithoutRelease(t *testing.T) {
	st.CheckLeaks(t)
	a, b := pair(t, shm, Config{})
	sending := st.Go(func() error { return flood(a, large) })
	var m Message
	st.Eventually(t, "a pool", func() bool {
		var err error
		m, err = b.Receive()
		st.Must(t, err)
		return b.Stats().Received.Shared > 0
	})
	st.Must(t, cmp.Or(b.Close(), m.Release()))
	st.WantAny(t, sending.Wait(t), syscall.ECONNRESET, syscall.EPIPE)
}

func testFullPool(t *testing.T, l st.Link) {
	st.CheckLeaks(t)
	a, b := warmPair(t, l)
	before := a.Stats().Sent
	for i := range maxSlots {
		st.Must(t, a.Send(st.Bytes(i, large)))
	}
	st.Equal(t, "paths", a.Stats().Sent.since(before), pathsOn(l, maxSlots))
	sending := st.Go(func() error { return a.Send(st.Bytes(maxSlots, large)) })
	for i := range maxSlots + 1 {
		st.Must(t, expect(b, st.Bytes(i, large)))
	}
	st.Must(t, sending.Wait(t))
	warm(t, l, a, b, large)
}

func TestFullPool(t *testing.T) { testFullPool(t, shm) }

func TestFullPoolOnModel(t *testing.T) {
	model.Start(t)
	testFullPool(t, st.Loopback(st.RDMA))
}

func setIdleAfter(t testing.TB, d time.Duration) {
	was := idleAfter.Swap(int64(d))
	t.Cleanup(func() { idleAfter.Store(was) })
}

func heapSize(h *heap) int {
	h.mu.Lock()
	defer h.mu.Unlock()
	return cap(h.buffer)
}

func TestIdleBuffersAreDropped(t *testing.T) {
	st.CheckLeaks(t)
	setIdleAfter(t, 5*time.Millisecond)
	a, b := pair(t, shm, Config{})
	for i := range 60 { // some of these race with the sweeps
		sending := st.Go(func() error { return build(a, st.Bytes(i, large), 0, Draft.Send) })
		time.Sleep(time.Duration(i%4) * time.Millisecond)
		st.Must(t, cmp.Or(expect(b, st.Bytes(i, large)), sending.Wait(t)))
		time.Sleep(time.Duration(i/7*(i%3)) * time.Millisecond)
	}
	st.Eventually(t, "both ends to free their buffers", func() bool { return mappedBuffers(t)+heapSize(&a.out.heap)+heapSize(&b.in.heap) == 0 })
	pass(t, a, b, large)
}

func TestOversizedBuffersAreDropped(t *testing.T) {
	st.CheckLeaks(t)
	const huge = 8 << 20
	a, b := pair(t, shm, Config{})
	warm(t, shm, a, b, huge)
	setIdleAfter(t, 20*time.Millisecond)
	a.out.pooling.outlet.sweeps.Reset(0)
	b.in.heap.sweeps.Reset(0)
	st.Eventually(t, "smaller buffers to replace them", func() bool {
		pass(t, a, b, large)
		a.out.mu.Lock()
		defer a.out.mu.Unlock()
		o := a.out.pooling.outlet
		return (o == nil || o.capacity < huge) && heapSize(&b.in.heap) < huge
	})
}

// The receiver leaves the pool while one message is in it and another is being built.
func TestSharedPathLost(t *testing.T) {
	st.CheckLeaks(t)
	a, b := warmPair(t, shm)
	before := a.Stats().Sent
	st.Must(t, a.Send(st.Bytes(1, large)))
	d, err := a.Reserve(large)
	st.Must(t, err)
	p, _ := d.Bytes()
	copy(p, st.Bytes(2, large))
	b.in.inlet.socket.Close()
	taken := a.out.pooling.outlet.medium.(*sharedMedium).file.Word(wordTaken)
	st.Eventually(t, "the receiver to leave", func() bool { return taken.Load()&takenClosed != 0 })
	sending := st.Go(func() error { return d.Send(large) })
	st.Must(t, cmp.Or(expect(b, st.Bytes(1, large)), expect(b, st.Bytes(2, large)), sending.Wait(t)))
	st.Equal(t, "paths", a.Stats().Sent.since(before), Paths{Shared: 1, Copied: 1})
	a.out.pooling.notBefore = time.Time{}
	warm(t, shm, a, b, large)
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

func TestHostileFrames(t *testing.T) {
	for name, c := range map[string]struct {
		frame []byte
		want  string
	}{
		"no such slot":  {frame(kindPooled, 0, 100, maxSlots), "in buffer 4"},
		"overrun":       {frame(kindPooled, 0, 2*large, 0), "missing or smaller"},
		"over limit":    {frame(kindPooled, 0, 1<<32-1, 0), "where this end accepts"},
		"short frame":   {frame(kindPooled, 0, 100), "unexpected frame"},
		"dropped pool":  {append(frame(kindInvite, 0, 1), frame(kindPooled, 0, 100, 0)...), "unexpected frame"},
		"first release": {frame(2, 0, 100, 0), "unexpected frame"},
	} {
		t.Run(name, func(t *testing.T) {
			st.CheckLeaks(t)
			a, b := warmPair(t, shm)
			inject(t, a, c.frame)
			st.WantText(t, receiveError(b), c.want, "faulty or hostile")
			st.WantText(t, receiveError(b), c.want)
		})
	}
}

func TestPoolMustBeEarned(t *testing.T) {
	st.CheckLeaks(t)
	a, b := pair(t, shm, Config{})
	pass(t, a, b, large)
	a.out.pooling.lastMiss = time.Now()
	st.Equal(t, "invited", a.out.invite(MaxSize, MaxSize), true)
	pass(t, a, b, large)
	st.Equal(t, "the receiver dialed", b.in.inlet != nil, false)
}

func TestOutOfDescriptors(t *testing.T) {
	st.CheckLeaks(t)
	a, b := pair(t, shm, Config{})
	var usual syscall.Rlimit
	st.Must(t, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &usual))
	st.Must(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 3, Max: usual.Max}))
	defer syscall.Setrlimit(syscall.RLIMIT_NOFILE, &usual) //nolint:errcheck // it was the limit before
	neverPools(t, a, b)
}

// steadyRDMA is a link whose stream keeps its first queue pairs, so that the model's counts are the pool's.
func steadyRDMA() st.Link {
	l := st.Loopback(st.RDMA)
	l.Options.FixedLink, l.Options.RingSize = true, 64<<10
	return l
}

func TestNoCommandPerMessage(t *testing.T) {
	st.CheckLeaks(t)
	m := model.Start(t)
	l := steadyRDMA()
	a, b := warmPair(t, l)
	before, paths := m.Counters(), a.Stats().Sent
	const messages = 20
	for i := range messages {
		p := st.Bytes(i, large)
		st.Must(t, cmp.Or(a.Send(p), build(a, p, 0, Draft.Send), expect(b, p), expect(b, p)))
	}
	after := m.Counters()
	st.Equal(t, "paths", a.Stats().Sent.since(paths), Paths{Pulled: 2 * messages})
	st.Equal(t, "registrations and other commands", after.Commands-before.Commands, 0)
	st.Equal(t, "regions", after.Live.MRs, before.Live.MRs)
}

// The pool's queue pair fails or falls silent, while the stream's own keeps working.
func TestRemotePathLost(t *testing.T) {
	for name, harm := range map[string]func(*model.Model, uint32){
		"failed": (*model.Model).FailQP,
		"silent": func(m *model.Model, qp uint32) { m.SilenceQP(qp, true) },
	} {
		t.Run(name, func(t *testing.T) {
			st.CheckLeaks(t)
			m := model.Start(t)
			l := steadyRDMA()
			a, b := warmPair(t, l)
			before := a.Stats().Sent
			st.Must(t, a.Send(st.Bytes(1, large)))
			qps := m.QPs()
			harm(m, qps[len(qps)-1].Number)
			sending := st.Go(func() error { return build(a, st.Bytes(2, large), 0, Draft.Send) })
			st.Eventually(t, "the sender to give up its pool", func() bool { return len(m.QPs()) < len(qps) })
			st.Must(t, cmp.Or(expect(b, st.Bytes(1, large)), expect(b, st.Bytes(2, large)), sending.Wait(t)))
			st.Equal(t, "paths", a.Stats().Sent.since(before), Paths{Pulled: 1, Copied: 1})
			a.out.pooling.notBefore = time.Time{}
			warm(t, l, a, b, large)
		})
	}
}

func TestShortOfLockedMemory(t *testing.T) {
	st.CheckLeaks(t)
	m := model.Start(t)
	l := steadyRDMA()
	a, b := pair(t, l, Config{})
	rings := m.Counters().Live.LockedBytes
	m.SetLockedLimit(int(rings) + 1<<20)
	st.Eventually(t, "the receiver to give up", func() bool {
		pass(t, a, b, large)
		if in := b.in.inlet; in != nil {
			in.mu.Lock()
			defer in.mu.Unlock()
			return in.ended
		}
		return false
	})
	pass(t, a, b, large)
	st.Equal(t, "messages by RDMA", a.Stats().Sent.Pulled, 0)
	st.Eventually(t, "the memory to be unpinned", func() bool { return m.Counters().Live.LockedBytes == rings })
}
