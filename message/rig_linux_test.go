package message

import (
	"bytes"
	"crypto/tls"
	"fmt"
	"net"
	"testing"
	"time"

	"github.com/ringlane/ringlane/internal/testing/labtest"
	"github.com/ringlane/ringlane/internal/testing/model"
	"github.com/ringlane/ringlane/internal/testing/proctest"
	st "github.com/ringlane/ringlane/internal/testing/streamtest"
)

func TestMain(m *testing.M) {
	idleAfter.Store(int64(time.Hour)) // so that a busy host does not cost a test its pool
	proctest.Main(m)
}

// large is more than any default ring holds, and than minRemote.
const large = 600_001

// cases are run on every link.
var cases = map[string]func(*testing.T, st.Link){
	"Sizes":               testSizes,
	"RandomTraffic":       testRandomTraffic,
	"ConcurrentSenders":   testConcurrentSenders,
	"ReleasedHandles":     testReleasedHandles,
	"SizeLimit":           testSizeLimit,
	"Batches":             testBatches,
	"ReadDeadline":        testReadDeadline,
	"WriteDeadline":       testWriteDeadline,
	"CloseWakes":          testCloseWakes,
	"LoansOutliveClose":   testLoansOutliveClose,
	"CloseSendsQueue":     testCloseSendsQueue,
	"Truncated":           testTruncated,
	"Checksum":            testChecksum,
	"ThroughProxy":        testThroughProxy,
	"ForeignPeer":         testForeignPeer,
	"BetweenProcesses":    testBetweenProcesses,
	"AnswerAndExit":       testAnswerAndExit,
	"CloseAfterSend":      testCloseAfterSend,
	"ReceiveThenClose":    testReceiveThenClose,
	"SenderExits":         testSenderExits,
	"NoOtherConnsBytes":   testNoOtherConnsBytes,
	"AnnouncedSizeIsFree": testAnnouncedSizeIsFree,
}

func runCases(t *testing.T, l st.Link) {
	for name, test := range cases {
		t.Run(name, func(t *testing.T) {
			st.CheckLeaks(t)
			test(t, l)
		})
	}
}

func TestOnNet(t *testing.T) { runCases(t, st.Loopback(st.Net)) }
func TestOnTCP(t *testing.T) { runCases(t, st.Loopback(st.TCP)) }
func TestOnSHM(t *testing.T) { runCases(t, st.Loopback(st.SHM)) }

func TestOnModel(t *testing.T) {
	model.Start(t)
	runCases(t, st.Loopback(st.RDMA))
}

func TestLabOnRDMA(t *testing.T) {
	labtest.Need(t)
	runCases(t, st.Lab())
}

func openBoth(t testing.TB, x, y net.Conn, xConfig, yConfig Config) (a, b *Conn) {
	t.Helper()
	opening := st.Go(func() (err error) {
		b, err = Open(t.Context(), y, yConfig)
		return err
	})
	a, err := Open(t.Context(), x, xConfig)
	st.Must(t, err)
	st.Must(t, opening.Wait(t))
	return st.Keep(t, a), st.Keep(t, b)
}

// pair returns two ends, of which the second has the given settings.
func pair(t testing.TB, l st.Link, config Config) (a, b *Conn) {
	t.Helper()
	x, y := l.Pair(t)
	return openBoth(t, x, y, Config{}, config)
}

// expect receives a message, compares it and releases it.
func expect(c *Conn, want []byte) error {
	m, err := c.Receive()
	if err != nil {
		return err
	}
	if got, _ := m.Bytes(); !bytes.Equal(got, want) {
		err = fmt.Errorf("received %d bytes that differ from the %d sent", len(got), len(want))
	}
	_ = m.Release()
	return err
}

// build sends p through a draft with room to spare.
func build(c *Conn, p []byte, spare int, end func(Draft, int) error) error {
	d, err := c.Reserve(len(p) + spare)
	if err != nil {
		return err
	}
	b, _ := d.Bytes()
	return end(d, copy(b, p))
}

// pass checks that a message of n bytes crosses.
func pass(t testing.TB, from, to *Conn, n int) {
	t.Helper()
	p := st.Bytes(n, n)
	sending := st.Go(func() error { return from.Send(p) })
	st.Must(t, expect(to, p))
	st.Must(t, sending.Wait(t))
}

// pathsOn returns the counts for n large messages on a link, once it has its pool.
func pathsOn(l st.Link, n uint64) Paths {
	switch l.Name {
	case st.SHM:
		return Paths{Shared: n}
	case st.RDMA:
		return Paths{Pulled: n}
	}
	return Paths{Copied: n}
}

func (p Paths) since(q Paths) Paths {
	return Paths{p.Shared - q.Shared, p.Pulled - q.Pulled, p.Copied - q.Copied}
}

// warm passes messages of n bytes until one goes through a pool, on a link that has them.
func warm(t testing.TB, l st.Link, from, to *Conn, n int) {
	t.Helper()
	st.Eventually(t, "a pool", func() bool {
		before := to.Stats().Received
		pass(t, from, to, n)
		return to.Stats().Received.since(before) == pathsOn(l, 1)
	})
}

// warmPair returns two ends, of which the first has a pool for large messages.
func warmPair(t testing.TB, l st.Link) (a, b *Conn) {
	t.Helper()
	a, b = pair(t, l, Config{})
	warm(t, l, a, b, large)
	return a, b
}

// inject writes frames, or anything else, past the sender.
func inject(t testing.TB, c *Conn, frames ...[]byte) {
	t.Helper()
	_, err := c.NetConn().Write(bytes.Join(frames, nil))
	st.Must(t, err)
}

// frame returns a header without a checksum, and a body of 32-bit words.
func frame(k kind, flags uint8, words ...uint32) []byte {
	b := announce(k, flags, uint32(4*len(words)))
	for _, w := range words {
		b = wire.AppendUint32(b, w)
	}
	return b
}

func announce(k kind, flags uint8, length uint32) []byte {
	b := make([]byte, plainHeader)
	header{length: length, kind: k, flags: flags}.put(b)
	return b
}

func receiveError(c *Conn) error {
	_, err := c.Receive()
	return err
}

func soon() time.Time { return time.Now().Add(20 * time.Millisecond) }

func TestOverTLS(t *testing.T) {
	st.CheckLeaks(t)
	x, y := st.Loopback(st.SHM).Pair(t)
	server, client := tlsConfigs()
	a, b := openBoth(t, tls.Client(x, client), tls.Server(y, server), Config{}, Config{})
	pass(t, a, b, 5)
	neverPools(t, b, a)
	st.Equal(t, "a pool was offered", b.out.pooling.outlet != nil, false)
}

// neverPools checks that a run of large messages goes through the stream.
func neverPools(t *testing.T, a, b *Conn) {
	t.Helper()
	for range 4 {
		pass(t, a, b, large)
	}
	st.Equal(t, "the receiver dialed", b.in.inlet != nil, false)
	st.Equal(t, "paths", a.Stats().Sent, Paths{Copied: 4})
}
