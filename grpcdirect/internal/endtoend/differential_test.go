//go:build linux

package endtoend

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"math/rand/v2"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/ringlane/ringlane/grpcdirect"
	"github.com/ringlane/ringlane/internal/testing/labtest"
)

// A program is one call, drawn from a seed: what the handler does, step by
// step, and what the client does in answer. Both write down all that they see.
// The steps are in lockstep, so that grpc-go's own transcript is repeatable.
type program struct {
	seed                         uint64
	clientStreams, serverStreams bool
	generatedUnary               bool // through Invoke and a MethodDesc
	md                           metadata.MD
	deadline                     bool
	steps                        []step
	ending                       ending
	result                       error
}

type step struct {
	action action
	size   int
	md     metadata.MD
}

type action int

const (
	request action = iota
	response
	closeSend
	setHeader
	sendHeader
	setTrailer
)

type ending int

const (
	handlerReturns ending = iota
	clientCancels
	clientTimesOut
	requestTooLarge
	responseTooLarge
	sendTooLarge
)

const programLimit = 600 << 10

func randomSize(r *rand.Rand) int {
	switch r.IntN(12) {
	case 0:
		return 0
	case 1:
		return 16<<10 - 12 + r.IntN(12) // around the largest whole message
	case 2:
		return []int{32 << 10, 256 << 10, 512 << 10}[r.IntN(3)] - 20 + r.IntN(24) // around the buffer and the parts
	}
	return r.IntN(2000)
}

func randomMetadata(r *rand.Rand) metadata.MD {
	md := metadata.MD{}
	for range r.IntN(4) {
		key := []string{"a", "b.c_d-1", "x-bin", "y-bin", "user-agent", "content-type", "grpc-status", "te", "grpc-custom"}[r.IntN(9)]
		value := make([]byte, []int{0, 1, 20, 200, 1500}[r.IntN(5)])
		for i := range value {
			if value[i] = byte(r.Uint32()); !strings.HasSuffix(key, "-bin") {
				value[i] = '!' + value[i]%94
			}
		}
		md.Append(key, string(value))
	}
	return md
}

func randomResult(r *rand.Rand) error {
	message := []string{"", "plain", "100% \t\n sure ☺", "bad \xff\xfe bytes", strings.Repeat("long ", 500)}[r.IntN(5)]
	st := status.New(codes.Code(1+r.IntN(18)), message)
	switch r.IntN(12) {
	case 0:
		return errors.New(message)
	case 1:
		return []error{context.Canceled, context.DeadlineExceeded, io.EOF}[r.IntN(3)]
	case 2:
		return fmt.Errorf("wrapped: %w", st.Err())
	case 3:
		return must(status.New(st.Code(), "detailed").WithDetails(payload(r.IntN(100)), &pb.Empty{})).Err()
	case 4, 5:
		return st.Err()
	}
	return nil
}

func newProgram(seed uint64) *program {
	r := rand.New(rand.NewPCG(seed, 0))
	p := &program{seed: seed, md: randomMetadata(r), deadline: r.IntN(2) == 0, result: randomResult(r)}
	if p.generatedUnary = r.IntN(3) == 0; !p.generatedUnary {
		p.clientStreams, p.serverStreams = r.IntN(3) > 0, r.IntN(3) > 0
	}
	if r.IntN(2) == 0 {
		p.ending = ending(1 + r.IntN(5))
	}
	closed, responded, headerSent := !p.clientStreams, false, false
	if closed {
		p.steps = append(p.steps, step{request, randomSize(r), nil})
	}
	for range r.IntN(10) {
		s := step{action(r.IntN(8) % 6), randomSize(r), randomMetadata(r)}
		switch {
		case (s.action == request || s.action == closeSend) && closed:
			continue
		case s.action == response && (p.generatedUnary || !p.serverStreams && responded):
			continue
		}
		if s.action == response && !p.serverStreams {
			s.size %= 2000 // the client receives it only at the end, so it must fit in the window
		}
		closed, responded = closed || s.action == closeSend, responded || s.action == response
		headerSent = headerSent || s.action == response || s.action == sendHeader
		p.steps = append(p.steps, s)
	}
	switch {
	case p.ending == requestTooLarge && !p.clientStreams:
		p.steps = nil
	case (p.ending == requestTooLarge || p.ending == sendTooLarge) && closed,
		p.ending == responseTooLarge && responded && !p.serverStreams,
		// The caller cannot tell when the header of such a call has arrived.
		(p.ending == clientCancels || p.ending == clientTimesOut) && (p.generatedUnary && headerSent || responded && !p.serverStreams),
		p.ending == sendTooLarge && responded && !p.serverStreams:
		p.ending = handlerReturns
	}
	return p
}

// A run is one execution of a program.
type run struct {
	*program
	client, server strings.Builder
	stepped        chan struct{} // the handler has done its steps
	returned       chan struct{}
}

func describeError(err error) string {
	st, isStatus := status.FromError(err)
	if err == nil || !isStatus {
		return fmt.Sprint(err)
	}
	return fmt.Sprintf("%v %q %v", st.Code(), st.Message(), st.Proto().GetDetails())
}

func describeMD(md metadata.MD) string {
	md = md.Copy()
	delete(md, "grpc-accept-encoding") // direct calls are not compressed
	return fmt.Sprintf("%q", map[string][]string(md))
}

func describeMessage(m *pb.Payload, err error) string {
	if err != nil {
		return describeError(err)
	}
	return fmt.Sprint(len(m.GetBody()), crc32.ChecksumIEEE(m.GetBody()))
}

// handle is the handler. stream is nil for a generated unary method, whose request decode gives.
func (r *run) handle(ctx context.Context, decode func(any) error, stream grpc.ServerStream) (reply *pb.Payload, err error) {
	defer close(r.returned)
	note := func(what ...any) { fmt.Fprintln(&r.server, what...) }
	md, _ := metadata.FromIncomingContext(ctx)
	method, _ := grpc.Method(ctx)
	_, hasDeadline := ctx.Deadline()
	from, _ := peer.FromContext(ctx)
	note(method, describeMD(md), hasDeadline, from.AuthInfo.AuthType(), ctx.Err())
	for _, s := range r.steps {
		switch viaStream := stream != nil && s.size%2 == 0; {
		case s.action == request || s.action == closeSend:
			m := new(pb.Payload)
			note("received", describeMessage(m, decode(m)))
		case s.action == response:
			note("sent", describeError(stream.SendMsg(payload(s.size))))
		case s.action == setHeader && viaStream:
			note("SetHeader", describeError(stream.SetHeader(s.md)))
		case s.action == setHeader:
			note("SetHeader", describeError(grpc.SetHeader(ctx, s.md)))
		case s.action == sendHeader && viaStream:
			note("SendHeader", describeError(stream.SendHeader(s.md)))
		case s.action == sendHeader:
			note("SendHeader", describeError(grpc.SendHeader(ctx, s.md)))
		case viaStream:
			stream.SetTrailer(s.md)
		default:
			note("SetTrailer", describeError(grpc.SetTrailer(ctx, s.md)))
		}
	}
	close(r.stepped)
	switch r.ending {
	case handlerReturns:
		return payload(int(r.seed % 100)), r.result
	case requestTooLarge:
		note("received", describeError(decode(new(pb.Payload))))
		return nil, errors.New("too late to matter")
	case responseTooLarge:
		if stream == nil {
			return payload(programLimit), nil
		}
		_ = stream.SendMsg(payload(programLimit)) // the cancellation may or may not overtake it
	}
	<-ctx.Done()
	note("done", ctx.Err())
	if stream != nil {
		note("SendHeader", describeError(stream.SendHeader(nil)))
	}
	return nil, r.result
}

// expiringContext passes its deadline when it is told to, and announces none.
type expiringContext struct{ context.Context }

func (c expiringContext) Value(any) any { return nil }

func (c expiringContext) Err() error {
	if c.Context.Err() != nil {
		return context.DeadlineExceeded
	}
	return nil
}

func (r *run) call(conn *grpc.ClientConn) {
	note := func(what ...any) { fmt.Fprintln(&r.client, what...) }
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	if r.ending == clientTimesOut {
		ctx = expiringContext{ctx}
	}
	if r.deadline {
		var stop func()
		ctx, stop = context.WithTimeout(ctx, time.Hour)
		defer stop()
	}
	ctx = metadata.AppendToOutgoingContext(metadata.NewOutgoingContext(ctx, r.md), "Seed", strconv.FormatUint(r.seed, 10))
	var header, trailer metadata.MD
	finished := make(chan error, 2)
	options := []grpc.CallOption{
		grpc.Header(&header), grpc.Trailer(&trailer), grpc.OnFinish(func(err error) { finished <- err }),
		grpc.MaxCallRecvMsgSize(programLimit), grpc.MaxCallSendMsgSize(programLimit + 1000),
	}
	gives := r.ending == clientCancels || r.ending == clientTimesOut
	if r.generatedUnary {
		size, reply := programLimit, new(pb.Payload)
		if len(r.steps) > 0 {
			size = r.steps[0].size
		}
		if gives {
			go func() { <-r.stepped; cancel() }()
		}
		note(describeMessage(reply, conn.Invoke(ctx, "/Programs/Unary", payload(size), reply, options...)))
	} else {
		r.stream(ctx, conn, cancel, options)
	}
	note("finished", describeError(<-finished), len(finished), header == nil, describeMD(header))
	if r.ending != responseTooLarge { // the trailer may or may not have come by then
		note(describeMD(trailer))
	}
	<-r.returned
}

func (r *run) stream(ctx context.Context, conn *grpc.ClientConn, cancel func(), options []grpc.CallOption) {
	note := func(what ...any) { fmt.Fprintln(&r.client, what...) }
	desc := &grpc.StreamDesc{ClientStreams: r.clientStreams, ServerStreams: r.serverStreams}
	stream := must(conn.NewStream(ctx, desc, fmt.Sprintf("/Programs/%v-%v", r.clientStreams, r.serverStreams), options...))
	recv := func() error {
		m := new(pb.Payload)
		err := stream.RecvMsg(m)
		note("received", describeMessage(m, err))
		return err
	}
	for _, s := range r.steps {
		switch {
		case s.action == request:
			note("sent", describeError(stream.SendMsg(payload(s.size))))
		case s.action == closeSend:
			note("closed", stream.CloseSend())
		case s.action == response && r.serverStreams:
			_ = recv()
		case s.action == sendHeader:
			md, err := stream.Header()
			note("header", describeMD(md), err)
		}
	}
	switch r.ending {
	case clientCancels, clientTimesOut:
		<-r.stepped
		cancel()
	case requestTooLarge:
		_ = stream.SendMsg(payload(programLimit)) // the refusal may or may not overtake it
	case sendTooLarge:
		<-r.stepped
		note("sent", describeError(stream.SendMsg(payload(2*programLimit))))
	}
	for recv() == nil && r.serverStreams {
		continue
	}
	md, err := stream.Header()
	note("header", describeMD(md), err, "trailer", describeMD(stream.Trailer()))
	<-stream.Context().Done()
}

// programServer serves the programs that runs holds.
func programServer(runs *sync.Map) func(anyServer) {
	find := func(ctx context.Context) *run {
		r, _ := runs.Load(metadata.ValueFromIncomingContext(ctx, "seed")[0])
		return r.(*run)
	}
	desc := &grpc.ServiceDesc{ServiceName: "Programs", Methods: []grpc.MethodDesc{{
		MethodName: "Unary",
		Handler: func(_ any, ctx context.Context, decode func(any) error, _ grpc.UnaryServerInterceptor) (any, error) {
			return find(ctx).handle(ctx, decode, nil)
		},
	}}}
	for kind := range 4 {
		c, s := kind&1 != 0, kind&2 != 0
		desc.Streams = append(desc.Streams, grpc.StreamDesc{
			StreamName: fmt.Sprintf("%v-%v", c, s), ClientStreams: c, ServerStreams: s,
			Handler: func(_ any, stream grpc.ServerStream) error {
				_, err := find(stream.Context()).handle(stream.Context(), stream.RecvMsg, stream)
				return err
			},
		})
	}
	return func(s anyServer) { s.RegisterService(desc, nil) }
}

// transcripts runs the programs on one connection, several at a time.
func transcripts(t *testing.T, r rig, programs []*program, together int) []string {
	var runs sync.Map
	r.register = programServer(&runs)
	r.server = []grpc.ServerOption{grpcdirect.MaxRecvMsgSize(programLimit)}
	r.client = []grpc.DialOption{grpcdirect.WithAuthority(serverName), grpcdirect.WithUserAgent("programs")}
	if r.direct() {
		r.server = append(r.server, grpcdirect.InTapHandle(onlyDirect))
	}
	c, _ := r.start(t, &service{})
	results := make([]string, len(programs))
	var running sync.WaitGroup
	for first := range together {
		running.Go(func() {
			for i := first; i < len(programs); i += together {
				one := &run{program: programs[i], stepped: make(chan struct{}), returned: make(chan struct{})}
				runs.Store(strconv.FormatUint(one.seed, 10), one)
				done := make(chan struct{})
				go func() { defer close(done); one.call(c.conn) }()
				select {
				case <-done:
					results[i] = "client:\n" + one.client.String() + "server:\n" + one.server.String()
				case <-time.After(patience):
					t.Errorf("seed %d hangs on %+v", one.seed, r)
					return
				}
			}
		})
	}
	running.Wait()
	return results
}

func TestProgramsMatchGRPC(t *testing.T) {
	noLeaks(t)
	count := 150
	if labtest.Long() {
		count = 10000
	}
	for i, r := range []rig{{}, {plainTCP: true}, {tls: true}} {
		programs := make([]*program, count)
		for n := range programs {
			programs[n] = newProgram(uint64(i*count + n))
		}
		want, got := transcripts(t, r.stock(), programs, 4), transcripts(t, r, programs, []int{1, 8, 2}[i])
		failures := 0
		for n, p := range programs {
			if got[n] == want[n] {
				continue
			}
			a, b := strings.Split(got[n], "\n"), strings.Split(want[n], "\n")
			for len(a) > 1 && len(b) > 1 && a[0] == b[0] {
				a, b = a[1:], b[1:]
			}
			t.Errorf("seed %d, with ending %d, first differs at\n%.400s\nwhere grpc-go gives\n%.400s", p.seed, p.ending, a[0], b[0])
			if failures++; failures == 10 {
				t.FailNow()
			}
		}
	}
}
