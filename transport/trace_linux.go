package transport

import (
	"context"
	"errors"
	"reflect"
)

// A traceContext keeps errChosen, which stops package net's dial when shm has
// connected, from reaching httptrace's ConnectDone as a failure.
//
// The hooks travel in a type internal to the standard library. Reflection
// reaches them without making every user of this package import crypto/tls, as
// httptrace would. A type of another shape passes through unchanged.
type traceContext struct{ context.Context }

func (c traceContext) Value(key any) any {
	value := c.Context.Value(key)
	original := reflect.ValueOf(value)
	if original.Kind() != reflect.Pointer || original.IsNil() || original.Type().String() != "*nettrace.Trace" {
		return value
	}
	trace := reflect.New(original.Type().Elem())
	trace.Elem().Set(original.Elem())
	field := trace.Elem().FieldByName("ConnectDone")
	if !field.IsValid() {
		return value
	}
	if done, _ := field.Interface().(func(network, address string, err error)); done != nil {
		field.Set(reflect.ValueOf(func(network, address string, err error) {
			if errors.Is(err, errChosen) {
				err = nil
			}
			done(network, address, err)
		}))
	}
	return trace.Interface()
}
