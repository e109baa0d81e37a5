//go:build linux

package main

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"strconv"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	pb "google.golang.org/grpc/interop/grpc_testing"
)

const maxSize = 64 << 20

type dialFunc func(ctx context.Context, network, address string) (net.Conn, error)

// A framework answers each request with the same reply, which its client checks.
type framework struct {
	serve   func(l net.Listener, reply []byte) error
	connect func(dial dialFunc, address string, callers int, reply []byte) (client, error)
}

// A client gives each concurrent caller a function that makes one request.
type client struct {
	caller func() func() error
	close  func()
}

// A test is the framework on each side: the baseline, and Ringlane.
type test struct {
	frameworks [2]framework
	batch      int  // requests or messages in each call of a caller's function
	stockPeer  bool // the server uses package net on both sides
}

var (
	unary, streamed, decoded = workload(unaryCalls), workload(streamedMessages), workload(decodedMessages)

	tests = map[string]test{
		"http":          {[2]framework{{serveHTTP, connectHTTP}, {serveHTTP, connectHTTP}}, 1, false},
		"grpc":          {[2]framework{{serveGRPC, connectGRPC}, {serveGRPC, connectGRPC}}, 1, false},
		"direct":        {[2]framework{{serveStock, unary.connectStock}, {serveDirect, unary.connectDirect(true)}}, 1, false},
		"direct-stream": {[2]framework{{serveStock, streamed.connectStock}, {serveDirect, streamed.connectDirect(true)}}, streamBatch, false},
		"decode-only":   {[2]framework{{serveStock, streamed.connectStock}, {serveStock, decoded.connectStock}}, streamBatch, false},
		"direct-stock":  {[2]framework{{serveStock, unary.connectStock}, {serveStock, unary.connectDirect(false)}}, 1, true},
	}
)

// allTests lists the tests in the order in which they run by default.
const allTests = "http,grpc,direct,direct-stream,decode-only,direct-stock"

var errWrongReply = errors.New("a reply differs from what the server sends")

func serveHTTP(l net.Listener, reply []byte) error {
	kind, length := []string{"application/octet-stream"}, []string{strconv.Itoa(len(reply))}
	return http.Serve(l, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header()["Content-Type"], w.Header()["Content-Length"] = kind, length
		_, _ = w.Write(reply) // the client checks
	}))
}

// connectHTTP uses HTTP/1.1, and so a connection for each caller.
func connectHTTP(dial dialFunc, address string, callers int, reply []byte) (client, error) {
	c := &http.Client{Transport: &http.Transport{DialContext: dial, MaxIdleConnsPerHost: callers, MaxConnsPerHost: callers}}
	url := "http://" + address + "/"
	return client{close: c.CloseIdleConnections, caller: func() func() error {
		var body bytes.Buffer
		return func() error {
			response, err := c.Get(url)
			if err != nil {
				return err
			}
			defer response.Body.Close()
			body.Reset()
			if _, err = io.Copy(&body, response.Body); err == nil && !bytes.Equal(body.Bytes(), reply) {
				return errWrongReply
			}
			return err
		}
	}}, nil
}

type service struct {
	pb.UnimplementedBenchmarkServiceServer
	reply *pb.SimpleResponse
}

func (s service) UnaryCall(context.Context, *pb.SimpleRequest) (*pb.SimpleResponse, error) {
	return s.reply, nil
}

func serveGRPC(l net.Listener, reply []byte) error {
	server := grpc.NewServer()
	pb.RegisterBenchmarkServiceServer(server, service{reply: &pb.SimpleResponse{Payload: &pb.Payload{Body: reply}}})
	return server.Serve(l)
}

func dialGRPC(dial dialFunc, address string) (*grpc.ClientConn, error) {
	return grpc.NewClient("passthrough:///"+address,
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(2*maxSize)),
		grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) { return dial(ctx, "tcp", address) }))
}

// connectGRPC has all callers share one connection, as gRPC clients do.
func connectGRPC(dial dialFunc, address string, _ int, reply []byte) (client, error) {
	conn, err := dialGRPC(dial, address)
	if err != nil {
		return client{}, err
	}
	c := pb.NewBenchmarkServiceClient(conn)
	return client{close: func() { conn.Close() }, caller: func() func() error {
		request := &pb.SimpleRequest{ResponseSize: int32(len(reply))}
		return func() error {
			response, err := c.UnaryCall(context.Background(), request)
			if err == nil && !bytes.Equal(response.GetPayload().GetBody(), reply) {
				return errWrongReply
			}
			return err
		}
	}}, nil
}
