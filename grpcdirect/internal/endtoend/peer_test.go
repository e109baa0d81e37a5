//go:build linux

package endtoend

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/test/bufconn"

	"github.com/ringlane/ringlane/grpcdirect"
	"github.com/ringlane/ringlane/grpcdirect/internal/wire"
)

// The peers in this file write frames by hand.

var testHello = wire.Hello{Version: wire.Version, Window: 1 << 16, MaxFields: 1 << 16, MaxStreams: 100}

func frame(t wire.Type, flags wire.Flags, stream uint32, payload []byte) []byte {
	return append(wire.Header{Length: uint32(len(payload)), Stream: stream, Type: t, Flags: flags}.Append(nil), payload...)
}

func open(stream uint32, method string, md metadata.MD) []byte {
	call := wire.Call{Method: "/grpc.testing.TestService/" + method, Metadata: md}
	payload, _ := call.Append(make([]byte, wire.TimeoutSize))
	return frame(wire.Open, 0, stream, payload)
}

func number(t wire.Type, stream, n uint32) []byte {
	return frame(t, 0, stream, binary.LittleEndian.AppendUint32(nil, n))
}

// greet connects to a server as a direct client.
func greet(t testing.TB, conn net.Conn, hello wire.Hello) io.Reader {
	t.Helper()
	t.Cleanup(func() { conn.Close() })
	check(t, conn.SetDeadline(time.Now().Add(patience)))
	must(conn.Write(hello.Offer()))
	answer, early, err := wire.ReadAnswer(conn)
	if err != nil || answer.Version != wire.Version {
		t.Fatalf("the answer is %+v, %v", answer, err)
	}
	return io.MultiReader(bytes.NewReader(early), conn)
}

// awaitFrame reads frames up to one of a type, and returns its payload.
func awaitFrame(r io.Reader, t wire.Type) ([]byte, error) {
	for header := make([]byte, wire.HeaderSize); ; {
		if _, err := io.ReadFull(r, header); err != nil {
			return nil, err
		}
		h := wire.ParseHeader(header)
		payload := make([]byte, h.Length)
		if _, err := io.ReadFull(r, payload); err != nil || h.Type == t {
			return payload, err
		}
	}
}

func TestNewerClientIsAnsweredInOurVersion(t *testing.T) {
	noLeaks(t)
	_, address := rig{}.serve(t, "127.0.0.1:0", &service{})
	conn, hello := must(net.Dial("tcp", address)), testHello
	hello.Version += 5
	r := greet(t, conn, hello)
	must(conn.Write(slices.Concat(open(1, "UnaryCall", nil), frame(wire.Message, wire.Last, 1, nil))))
	if end := must(awaitFrame(r, wire.End)); len(end) != 0 {
		t.Errorf("the call ended with %q", end)
	}
}

func TestAnnouncedSizesReserveNoMemory(t *testing.T) {
	noLeaks(t)
	const streams = 200
	_, address := rig{plainTCP: true, server: []grpc.ServerOption{grpcdirect.MaxRecvMsgSize(1 << 30)}}.serve(t, "127.0.0.1:0", &service{})
	conn := must(net.Dial("tcp", address))
	r := greet(t, conn, testHello)
	var frames []byte
	for id := range uint32(streams) {
		frames = slices.Concat(frames, open(id+1, "UnaryCall", nil), number(wire.Start, id+1, 1<<30), frame(wire.Part, 0, id+1, []byte("x")))
	}
	frames = wire.Header{Type: wire.Open, Stream: streams + 1, Length: 16 << 20}.Append(append(frames, frame(wire.Ping, 0, 0, nil)...))

	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	must(conn.Write(frames))
	must(awaitFrame(r, wire.Pong))
	check(t, conn.(*net.TCPConn).CloseWrite())
	_, _ = io.Copy(io.Discard, r) // until the server has met the end, and closed
	runtime.ReadMemStats(&after)
	if grown := after.TotalAlloc - before.TotalAlloc; grown > 4<<20 {
		t.Errorf("%d bytes of frames made the server allocate %d", len(frames), grown)
	}
}

func TestOpeningAndCancellingStartsBoundedWork(t *testing.T) {
	noLeaks(t)
	const limit = 10
	var started atomic.Int32
	release := make(chan struct{})
	s, address := rig{server: []grpc.ServerOption{grpcdirect.MaxConcurrentStreams(limit)}}.serve(t, "127.0.0.1:0", &service{duplex: func(duplexServer) error {
		started.Add(1)
		<-release
		return nil
	}})
	conn := must(net.Dial("tcp", address))
	r := greet(t, conn, testHello)
	must(conn.Write(bytes.Repeat(slices.Concat(open(1, "FullDuplexCall", nil), frame(wire.Cancel, 0, 1, nil)), 10*limit)))
	if _, err := io.Copy(io.Discard, r); errors.Is(err, os.ErrDeadlineExceeded) {
		t.Error("the connection stayed open")
	}
	close(release)
	if s.GracefulStop(); started.Load() != limit {
		t.Errorf("%d handlers ran, want %d", started.Load(), limit)
	}
}

// brokenClients are sequences of frames that end a connection.
func brokenClients() map[string][]byte {
	stream, large := open(1, "FullDuplexCall", nil), number(wire.Start, 1, 20_000)
	return map[string][]byte{
		"unknown type":           frame(99, 0, 1, nil),
		"a server's frame":       frame(wire.End, 0, 1, nil),
		"header over the limit":  wire.Header{Type: wire.Open, Stream: 1, Length: 1 << 31}.Append(nil),
		"call on the tunnel":     open(0, "UnaryCall", nil),
		"stream opened twice":    slices.Concat(stream, stream),
		"part without a start":   slices.Concat(stream, frame(wire.Part, 0, 1, []byte("x"))),
		"part past the end":      slices.Concat(stream, large, frame(wire.Part, 0, 1, make([]byte, 20_001))),
		"message inside another": slices.Concat(stream, large, frame(wire.Message, 0, 1, nil)),
		"end inside a message":   slices.Concat(stream, large, frame(wire.CloseSend, 0, 1, nil)),
		"no credit":              slices.Concat(stream, bytes.Repeat(frame(wire.Message, 0, 1, make([]byte, 16_000)), 6)),
		"impossible ack":         frame(wire.Ack, 0, 0, bytes.Repeat([]byte{1}, 8)),
	}
}

var smallLimits = []grpc.ServerOption{grpcdirect.MaxHeaderListSize(8000), grpcdirect.StaticStreamWindowSize(64 << 10), grpcdirect.MaxConcurrentStreams(20)}

func TestBrokenClientLosesOnlyItsConnection(t *testing.T) {
	noLeaks(t)
	c, _ := rig{server: smallLimits}.start(t, &service{duplex: func(stream duplexServer) error {
		<-stream.Context().Done()
		return nil
	}})
	silent := must(net.Dial("tcp", c.conn.Target()))
	defer silent.Close()
	for name, frames := range brokenClients() {
		conn := must(net.Dial("tcp", c.conn.Target()))
		r := greet(t, conn, testHello)
		_, _ = conn.Write(frames) // the server may close before the last of them
		if _, err := io.Copy(io.Discard, r); errors.Is(err, os.ErrDeadlineExceeded) || !c.call(t) {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestMalformedCallFailsAlone(t *testing.T) {
	noLeaks(t)
	c, _ := rig{server: smallLimits}.start(t, &service{})
	conn := must(net.Dial("tcp", c.conn.Target()))
	r := greet(t, conn, testHello)
	for want, frames := range map[string][]byte{
		"larger than the limit": open(1, "UnaryCall", metadata.MD{"k": make([]string, 1000)}),
		"reserved key":          bytes.Replace(open(1, "UnaryCall", metadata.Pairs("xauthority", "v")), []byte("xauth"), []byte(":auth"), 1),
		"control character":     open(1, "UnaryCall", metadata.Pairs("k", "a\nb")),
		"runs past the end":     frame(wire.Open, 0, 1, append(make([]byte, wire.TimeoutSize), 100)),
	} {
		must(conn.Write(frames))
		if end := must(wire.ParseStatus(must(awaitFrame(r, wire.End)), 1000)); codes.Code(end.Code) != codes.Internal || !strings.Contains(end.Message, want) {
			t.Errorf("got %+v, want %q", end, want)
		}
	}
	stream := must(c.FullDuplexCall(testContext(t)))
	wantStatus(t, c.conn.Invoke(testContext(t), "/line\n/break", &pb.Empty{}, &pb.Empty{}), codes.Internal, "control character")
	check(t, roundTrip(stream, 10))
}

// TestClientThatDoesNotRead opens calls without end. Their replies must not pile up.
func TestClientThatDoesNotRead(t *testing.T) {
	noLeaks(t)
	var served atomic.Int32
	l := bufconn.Listen(1 << 12)
	rig{server: smallLimits}.serveOn(t, l, &service{unary: func(context.Context, *pb.SimpleRequest) error {
		served.Add(1)
		return status.Error(codes.Aborted, strings.Repeat("x", 10_000))
	}})
	conn := must(l.Dial())
	greet(t, conn, testHello)
	for id := uint32(1); ; id++ {
		if _, err := conn.Write(slices.Concat(open(id, "UnaryCall", nil), frame(wire.Message, wire.Last, id, nil))); err != nil {
			break
		}
		if n := served.Load(); n > 100 {
			t.Fatalf("%d calls were served, and none of their replies read", n)
		}
	}
}

// FuzzServer gives a server any frames. It must not panic, and must be able to stop.
func FuzzServer(f *testing.F) {
	for _, frames := range brokenClients() {
		f.Add(frames[:min(len(frames), 500)])
	}
	f.Add(slices.Concat(open(1, "UnaryCall", metadata.Pairs("k", "v")), frame(wire.Message, wire.Last, 1, nil),
		open(2, "FullDuplexCall", nil), frame(wire.Message, wire.Starved, 2, nil), number(wire.Credit, 2, 9), frame(wire.CloseSend, 0, 2, nil),
		frame(wire.Ping, 0, 0, nil), frame(wire.Message, 0, 0, []byte(wire.Preface)), frame(wire.Cancel, 0, 0, nil), frame(wire.GoAway, 0, 0, nil)))
	f.Fuzz(func(t *testing.T, frames []byte) {
		l := bufconn.Listen(1 << 12)
		s := rig{server: smallLimits}.serveOn(t, l, &service{})
		conn := must(l.Dial())
		r := greet(t, conn, testHello)
		go io.Copy(io.Discard, r) //nolint:errcheck // any answer will do
		_, _ = conn.Write(frames)
		conn.Close()
		check(t, receive(t, inBackground(func() error { s.GracefulStop(); return nil })))
	})
}

// callScripted makes a call to a server that answers with the given frames, and then closes.
func callScripted(t *testing.T, frames []byte) error {
	l := bufconn.Listen(1 << 12)
	defer l.Close()
	go func() {
		conn, err := l.Accept()
		if err != nil {
			return
		}
		defer conn.Close()
		_, _, _ = wire.ReadOffer(conn)
		_, _ = conn.Write(append(testHello.Answer(), frame(wire.Message, 0, wire.Tunnel, []byte{0, 0, 0, 4, 0, 0, 0, 0, 0})...)) // empty SETTINGS
		_, _ = awaitFrame(conn, wire.Open)
		go io.Copy(io.Discard, conn) //nolint:errcheck // it ends with the connection
		_, _ = conn.Write(frames)
	}()
	c := rig{client: []grpc.DialOption{grpcdirect.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return l.DialContext(ctx) })}}.dial(t, "passthrough:///script")
	ctx := testContext(t)
	var header, trailer metadata.MD
	_, err := c.UnaryCall(ctx, &pb.SimpleRequest{}, grpc.Header(&header), grpc.Trailer(&trailer))
	if ctx.Err() != nil {
		t.Error("the call hung")
	}
	return err
}

// brokenServers are answers to a call, by the error that the call gets.
func brokenServers() map[string][]byte {
	reply := frame(wire.Message, 0, 1, nil)
	mismatch, _ := (&wire.Status{Code: 5, Trailer: metadata.Pairs("grpc-status-details-bin", "\x08\x06")}).Append(nil)
	return map[string][]byte{
		"unknown type 0":      make([]byte, wire.HeaderSize),
		"type 1 for stream 2": open(2, "UnaryCall", nil),
		"type 6 for stream 1": slices.Concat(reply, frame(wire.Headers, 0, 1, nil)),
		"type 7 for stream 0": frame(wire.End, 0, wire.Tunnel, nil),
		"type 9 for stream 1": bytes.Repeat(frame(wire.Release, 0, 1, nil), 2),
		"middle of a message": slices.Concat(reply, number(wire.Start, 1, 20_000), frame(wire.End, 0, 1, nil)),
		"runs past the end":   frame(wire.End, 0, 1, []byte{1}),
		"larger than max":     number(wire.Start, 1, 1<<32-1),
		"no response message": frame(wire.End, wire.Released, 1, nil),
		"details have 6":      frame(wire.End, wire.Released, 1, mismatch),
		"another message":     slices.Concat(reply, reply),
	}
}

func TestBrokenServerFailsTheCall(t *testing.T) {
	noLeaks(t)
	for want, frames := range brokenServers() {
		if err := callScripted(t, frames); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
	wantStatus(t, callScripted(t, frame(wire.Message, 0, 1, nil)), codes.Unavailable, "") // a reply without its status
}

// FuzzClient gives a client any frames. Its call must end, with a status.
func FuzzClient(f *testing.F) {
	for _, frames := range brokenServers() {
		f.Add(frames)
	}
	f.Add(slices.Concat(frame(wire.Headers, 0, 1, []byte("\x01k\x01v")), frame(wire.GoAway, 0, 0, nil), frame(wire.Message, 0, 1, nil), frame(wire.End, wire.Released, 1, nil)))
	f.Fuzz(func(t *testing.T, frames []byte) {
		if _, isStatus := status.FromError(callScripted(t, frames)); !isStatus {
			t.Error("the error is not a status")
		}
	})
}
